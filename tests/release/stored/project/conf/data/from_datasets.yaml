_target_: koja.FromDatasets
train: {_target_: points_project.Points, _partial_: true, split: train}
validation: {_target_: points_project.Points, _partial_: true, split: val}
test: {_target_: points_project.Points, _partial_: true, split: test}
batch_size: 8
micro_batch_size: 4
drop_last: true
num_workers: 0
