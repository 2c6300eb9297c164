# @package _global_
max_epochs: 8
threads: 1
model:
  _target_: mnist_template.DigitsModule
  net: {_target_: mnist_template.DenseNet, input_size: 36, hidden_sizes: [32, 32]}
  optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.03, weight_decay: 0.0}
  scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, _partial_: true, mode: min, factor: 0.1, patience: 1}
  compile: false
