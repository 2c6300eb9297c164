# @package _global_
defaults:
  - override /model: spirals  # so that data=spirals alone picks it

data:
  _target_: spirals.SpiralsData
  path: null            # a CSV file; without one, generated spirals
  jitter: 0.02
  batch_size: 48        # over all devices
  micro_batch_size: 16  # three to a step, so up to three devices have work
  num_workers: 0
