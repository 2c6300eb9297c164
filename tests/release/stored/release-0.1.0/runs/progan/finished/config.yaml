recipe: images
run_dir: /tmp/koja-release/outputs/progan
resume: null
seed: 0
max_ticks: null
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
  _target_: koja.recipes.images.data.Images
  encoding: null
  background: white
  max_pixels: 128000000
  max_unusable_share: 0.1
  flip: true
  validation_images: 4
  max_resolution: 16
  fade_share: 0.5
  images_per_stage:
    8: 16
    16: 32
    32: 200000
    64: 100000
    128: 100000
    256: 100000
    512: 100000
    1024: 100000
  batch_size: 8
  micro_batch_size: 4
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
  loss:
    _target_: koja.recipes.images.losses.NonSaturatingLoss
    r1_weight: 0.3
    r1_every: 2
  _target_: koja.recipes.images.module.ProGan
  lr: 0.008
  beta1: 0.0
  beta2: 0.99
  average_decay: 0.997
  augment:
  - colour
  - translation
  - cutout
  network:
    _target_: koja.recipes.images.generator.Generator
    latent_size: 4
    channel_base: 128
    max_channels: 4
    conditional: true
choices:
  data: images
  experiment: gan_tiny
  gan_loss: non_saturating
  logger: jsonl
  model: progan
  trainer: default
