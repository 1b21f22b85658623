# @package _global_
# The final model and the recipe of the apple paper.
defaults:
  - override /model: apple
  - override /recipe: apple
