recipe: spirals
run_dir: /tmp/koja-release/outputs/search/trial-002
resume: null
seed: 0
max_ticks: 384
max_epochs: null
bitwise: false
threads: 1
checkpoint:
  every_ticks: null
  every_seconds: 180
  keep: 1
validation:
  every_ticks: 100000
callbacks: {}
data:
  path: null
  _target_: spirals.SpiralsData
  jitter: 0.02
  batch_size: 48
  micro_batch_size: 16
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
  _target_: spirals.SpiralsModel
  lr: 0.03866
  width: 8
  dropout: 0.1
choices:
  data: spirals
  experiment: null
  logger: jsonl
  model: spirals
  trainer: default
