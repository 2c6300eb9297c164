_target_: points_project.Classifier
optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.05}
scheduler: {_target_: torch.optim.lr_scheduler.StepLR, _partial_: true, step_size: 1, gamma: 0.7}
