# @package _global_
# The recommended small fruit detector. It downloads a pretrained backbone.
defaults:
  - override /model: orchard
  - override /recipe: orchard
