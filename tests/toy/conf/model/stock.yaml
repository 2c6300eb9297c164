# @package _global_
max_epochs: 5
threads: 1
logger: {every_ticks: 8}
model:
  _target_: toy.trainer_habits.Plain
callbacks:
  interrupter: {_target_: toy.trainer_habits.Interrupter}
