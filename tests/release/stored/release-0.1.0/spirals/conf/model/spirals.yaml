# @package _global_
max_epochs: 20
threads: 1

model:
  _target_: spirals.SpiralsModel
  lr: 0.01
  width: 64
  dropout: 0.1
