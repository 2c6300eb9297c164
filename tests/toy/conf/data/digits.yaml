_target_: koja.FromDataModule
datamodule:
  _target_: mnist_template.DigitsDataModule
  batch_size: ${data.batch_size}
batch_size: 16
