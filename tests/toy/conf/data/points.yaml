_target_: koja.FromDatasets
train: {_target_: toy.trainer_habits.points, count: 32, seed: 0}
validation: {_target_: toy.trainer_habits.points, count: 16, seed: 1}
test: {_target_: toy.trainer_habits.points, count: 24, seed: 2}
batch_size: 8
micro_batch_size: 8
shuffle: false
