defaults: [jsonl]

tensorboard: true  # into the run's tensorboard/ folder
