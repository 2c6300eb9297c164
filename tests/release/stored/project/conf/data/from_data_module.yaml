_target_: koja.FromDataModule
datamodule: {_target_: points_project.PointsModule, _partial_: true}
batch_size: 8
micro_batch_size: 4
num_workers: 0
