# @package _global_
max_epochs: 8
threads: 1
model:
  _target_: ordinary.Classifier
  net: {_target_: torch.nn.Linear, in_features: 4, out_features: 2}
  optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.05}
  scheduler: {_target_: torch.optim.lr_scheduler.StepLR, _partial_: true, step_size: 3}
