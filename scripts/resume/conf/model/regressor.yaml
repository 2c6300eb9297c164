# @package _global_
max_ticks: 1440
threads: 1
model:
  _target_: scripts.resume.task.Regressor
  width: 32
  layers: 1
