# @package _global_
# A few seconds on the embedded sample, with a random backbone made on the spot, for tests. It takes any UD model.
defaults:
  - override /data: ud

threads: 1
max_ticks: 144
max_epochs: null
validation:
  every_ticks: 60

data:
  batch_size: 6
  micro_batch_size: 2
  mixing: 6
  held_out_share: 0.1
  max_validation_sentences: 16

model:
  lr: 1e-2
