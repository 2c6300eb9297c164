# @package _global_
# A baseline: the default networks and budget, trained with the original method's losses.
defaults:
  - /names/reference_losses@model.objectives
  - override /data: stage2

model:
  network:
    start_noise: 1.0
