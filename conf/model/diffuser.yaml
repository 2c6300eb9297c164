# @package _global_
defaults:
  - /names/autoencoder@stage1

stage1:
  run: null  # a finished names run to take the autoencoders from; without one they are trained first
  seed: 0
  data:      # over the keys of data.*
    _target_: koja.recipes.names.data.SingleNames
    batch_size: 512
    micro_batch_size: 512  # fastest on one device; lower it to use several

max_ticks: 400000
max_epochs: 20

model:
  _target_: koja.recipes.names.stage2.DiffuserModule
  lr: 2e-3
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
      width: 256
      layers: 1
      dropout: 0.0
      memory_cells: 4096
      memory_threshold: 0.55
      time_steps: 1000
      sampling_steps: 4
  objectives:
    back_translation:
      _target_: koja.recipes.names.losses.BackTranslation
      denoising: 1.0
      ko_tokens: 0.1
      ja_tokens: 0.0
