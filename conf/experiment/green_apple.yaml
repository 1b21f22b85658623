# @package _global_
# The final model and the recipe of the green-apple paper.
defaults:
  - override /model: green_apple
  - override /recipe: green_apple
