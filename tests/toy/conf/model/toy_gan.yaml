# @package _global_
max_ticks: 300
threads: 1
model:
  _target_: toy_recipe.Gan
  lr: 0.01
  mistake: null
