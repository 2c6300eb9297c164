# @package _global_
# A few seconds on the embedded sample, for tests. Add data=stage1 to train the autoencoders alone.
defaults:
  - /names/tiny/diffuser@_global_
  - override /data: stage2

threads: 1
validation:
  every_ticks: 1700

data:
  max_validation_names: 48
