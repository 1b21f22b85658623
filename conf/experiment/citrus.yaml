# @package _global_
# The final model and the recipe of the citrus paper.
defaults:
  - override /model: citrus
  - override /recipe: citrus
