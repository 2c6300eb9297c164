recipe: ud
run_dir: /tmp/koja-release/outputs/ud-biaffine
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
  _target_: koja.recipes.ud.biaffine.data.BiaffineTreebank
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
  backbone: backbones/bert
  encoder_layers: 8
  mixed_layers: 4
  fine_tune: false
  max_length: 1000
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
  _target_: koja.recipes.ud.biaffine.module.BiaffineModule
  backbone: backbones/bert
  encoder:
    layers: 8
    mixed_layers: 4
    fine_tune: false
    lr_scale: 0.02
  lr: 0.01
  warmup: 0.05
  decay: linear
  weight_decay: 0.01
  beta2: 0.95
  network:
    _target_: koja.recipes.ud.biaffine.parser.BiaffineParser
    character_width: 8
    word_width: 12
    word_layers: 1
    dropout: 0.1
choices:
  data: ud
  experiment: ud_tiny
  logger: jsonl
  model: ud_biaffine
  trainer: default
