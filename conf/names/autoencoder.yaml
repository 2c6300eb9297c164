# Stage 1, whether it is trained alone or under stage1.* before the diffuser.
max_ticks: 2000000
max_epochs: 40

model:
  _target_: koja.recipes.names.stage1.AutoencoderModule
  lr: 5e-3
  warmup: 0.05
  weight_decay: 0.01
  beta2: 0.98
  mask_share: 0.01
  latent_noise: {ko: [0.15, 0.7], ja: [0.15, 0.75]}
  network:
    _target_: koja.recipes.names.autoencoders.Autoencoders
    ko:
      _target_: koja.recipes.names.mlp.MlpAutoencoder
      _partial_: true
      latent_vectors: 2
      latent_width: 12
      width: 160
      encoder_layers: 1
      decoder_layers: 1
      dropout: 0.0
    ja:
      _target_: koja.recipes.names.mlp.MlpAutoencoder
      _partial_: true
      latent_vectors: 2
      latent_width: 12
      width: 192
      encoder_layers: 1
      decoder_layers: 2
      dropout: 0.0
