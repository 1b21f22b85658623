# @package _global_
# The final model and the recipe of the pear paper.
defaults:
  - override /model: pear
  - override /recipe: pear
