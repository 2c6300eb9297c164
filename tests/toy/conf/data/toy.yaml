_target_: toy_recipe.ToyData
path: null
records: 50
batch_size: 10
micro_batch_size: 2
num_workers: 0
