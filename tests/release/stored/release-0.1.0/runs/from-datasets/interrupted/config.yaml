recipe: from_datasets
run_dir: /tmp/koja-release/outputs/from-datasets
resume: null
seed: 0
max_ticks: 64
max_epochs: null
bitwise: false
threads: 1
checkpoint:
  every_ticks: null
  every_seconds: 180
  keep: 1
validation:
  every_ticks: 16
callbacks:
  ema:
    _target_: pytorch_lightning.callbacks.EMAWeightAveraging
data:
  path: /tmp/koja-release/points
  _target_: koja.FromDatasets
  train:
    _target_: points_project.Points
    _partial_: true
    split: train
  validation:
    _target_: points_project.Points
    _partial_: true
    split: val
  test:
    _target_: points_project.Points
    _partial_: true
    split: test
  batch_size: 8
  micro_batch_size: 4
  drop_last: true
  num_workers: 0
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  tf32: null
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  detect_anomaly: false
  profiler: null
  max_time: null
  limit_val_batches: null
  num_sanity_val_steps: 0
  enable_progress_bar: true
  enable_model_summary: false
logger:
  every_ticks: 1
model:
  _target_: points_project.Classifier
  optimizer:
    _target_: torch.optim.Adam
    _partial_: true
    lr: 0.05
  scheduler:
    _target_: torch.optim.lr_scheduler.StepLR
    _partial_: true
    step_size: 1
    gamma: 0.7
choices:
  data: from_datasets
  experiment: null
  logger: jsonl
  model: classifier
  trainer: default
