recipe: ud
run_dir: /tmp/koja-release/outputs/ud-embeds
resume: null
seed: 0
max_ticks: 36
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
  _target_: koja.recipes.ud.embeds.data.EmbedsTreebank
  train_path: null
  dev_path: null
  test_path: null
  treebank: null
  release: r2.18
  repository: https://github.com/UniversalDependencies
  encoding: null
  max_unusable_share: 0.1
  held_out_share: 0.1
  max_validation_sentences: 2
  batch_size: 6
  micro_batch_size: 3
  mixing: 6
  num_workers: 0
  backbone: backbones/gpt2
  max_length: 2048
  spare_rows: true
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  tf32: null
  gradient_clip_val: 1.0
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
  _target_: koja.recipes.ud.embeds.module.EmbedsModule
  backbone: backbones/gpt2
  lr: 0.01
  warmup: 0.1
  decay: linear
  weight_decay: 0.0
  beta2: 0.999
  network:
    _target_: koja.recipes.ud.embeds.parser.EmbedsParser
    dropout: 0.1
choices:
  data: ud
  experiment: ud_tiny
  logger: jsonl
  model: ud_embeds
  trainer: default
