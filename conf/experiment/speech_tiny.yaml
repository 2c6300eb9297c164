# @package _global_
# A few seconds on the embedded sample, for tests.
defaults:
  - override /data: speech

threads: 1
max_ticks: 200
max_epochs: null
validation:
  every_ticks: 90

data:
  batch_size: 9
  micro_batch_size: 3
  max_frames: 1000
  max_validation_clips: 12
  ngram_order: 3

model:
  lr: 1e-2
  network: {channels: 4, width: 32, convolutions: 1, kernel: 7, lstms: 1, beam: 2}
