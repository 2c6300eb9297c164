_target_: koja.FromDataModule
datamodule:
  _target_: ordinary.NoisyModule
  _partial_: true
batch_size: 6
micro_batch_size: 2
