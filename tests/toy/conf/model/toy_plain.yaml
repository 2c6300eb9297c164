# @package _global_
max_ticks: 200
threads: 1
model:
  _target_: toy_recipe.Plain
  lr: 0.01
