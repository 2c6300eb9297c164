recipe: names
run_dir: /tmp/koja-release/outputs/grid/model.lr=0.01
resume: null
seed: 0
max_ticks: 32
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
  path: /tmp/koja-release/tables
  ko:
    table: data_korea
    version: null
    file: null
    name_column: name
    age_column: age
    max_tokens: 10
  ja:
    table: data
    version: null
    file: null
    name_column: hiragana
    age_column: age
    max_tokens: 20
  encoding:
    ko: null
    ja: null
  max_len: 10000
  max_unusable_share: 0.1
  held_out_share: 0.2
  max_validation_names: 48
  shuffle: true
  num_workers: 0
  _target_: koja.recipes.names.data.PairedNames
  batch_size: 8
  micro_batch_size: 4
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
stage1:
  max_ticks: 96
  max_epochs: null
  model:
    _target_: koja.recipes.names.stage1.AutoencoderModule
    lr: 0.02
    warmup: 0.05
    weight_decay: 0.01
    beta2: 0.98
    mask_share: 0.1
    latent_noise:
      ko:
      - 0.15
      - 0.7
      ja:
      - 0.15
      - 0.75
    network:
      _target_: koja.recipes.names.autoencoders.Autoencoders
      ko:
        _target_: koja.recipes.names.mlp.MlpAutoencoder
        _partial_: true
        latent_vectors: 2
        latent_width: 4
        width: 6
        encoder_layers: 1
        decoder_layers: 1
        dropout: 0.1
      ja:
        _target_: koja.recipes.names.mlp.MlpAutoencoder
        _partial_: true
        latent_vectors: 2
        latent_width: 4
        width: 6
        encoder_layers: 1
        decoder_layers: 1
        dropout: 0.1
  run: /tmp/koja-release/outputs/grid/shared-stage1/16245057
  seed: 0
  data:
    _target_: koja.recipes.names.data.SingleNames
    batch_size: 16
    micro_batch_size: 8
model:
  _target_: koja.recipes.names.stage2.DiffuserModule
  lr: 0.01
  warmup: 0.05
  weight_decay: 0.01
  beta2: 0.98
  network:
    _target_: koja.recipes.names.translator.NameTranslator
    start_noise: 0.0
    variety: 0.7
    bridge:
      _target_: koja.recipes.names.mlp.MlpBridge
      _partial_: true
      width: 6
      layers: 1
      dropout: 0.1
      memory_cells: 8
      memory_threshold: 0.55
      time_steps: 1000
      sampling_steps: 2
  objectives:
    back_translation:
      _target_: koja.recipes.names.losses.BackTranslation
      denoising: 1.0
      ko_tokens: 0.1
      ja_tokens: 0.0
choices:
  data: stage2
  experiment: names_tiny
  logger: jsonl
  model: diffuser
  trainer: default
