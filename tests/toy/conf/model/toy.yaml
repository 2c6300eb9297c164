# @package _global_
max_ticks: 300
threads: 1
model:
  _target_: toy_recipe.Regressor
  lr: 0.01
  dropout: 0.2
  extra: null
