recipe: text
run_dir: /tmp/koja-release/outputs/sae
resume: null
seed: 0
max_ticks: 192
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
  path: /tmp/koja-release/corpus.txt
  _target_: koja.recipes.text.data.Text
  train_path: null
  dev_path: null
  test_path: null
  hub:
    dataset: null
    name: null
    split: train
    revision: null
  encoding: null
  text_column: text
  field: null
  unit: line
  filters: {}
  limit: null
  stratify_by: null
  max_unusable_share: 0.1
  held_out_share: 0.2
  max_validation_tokens: 1000
  backbone: backbones/gpt2
  layer: null
  context: 32
  max_cache_gb: 20
  block_tokens: 250000
  batch_size: 32
  micro_batch_size: 16
  num_workers: 0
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
  _target_: koja.recipes.text.module.SaeModule
  lr: 0.02
  warmup: 0.02
  decay: linear
  weight_decay: 0.0
  beta2: 0.99
  l1_weight: 2.0
  dead_after_tokens: 32
  auxiliary_k: 2
  auxiliary_weight: 0.03125
  indexed_tokens: 4000
  network:
    _target_: koja.recipes.text.network.TextAutoencoder
    latents: 16
    kind: top_k
    k: 4
choices:
  data: text
  experiment: sae_tiny
  logger: jsonl
  model: sae
  trainer: default
