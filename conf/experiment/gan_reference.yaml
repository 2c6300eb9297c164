# @package _global_
# The set-up of Karras and others (2018), up to 1024 px. It needs GPUs.
defaults:
  - override /data: images
  - override /gan_loss: wgan_gp

threads: null
validation:
  every_ticks: 400000

data:
  max_resolution: 1024
  images_per_stage: 1200000
  fade_share: 0.5
  batch_size: {8: 128, 16: 128, 32: 64, 64: 32, 128: 16, 256: 8, 512: 4, 1024: 4}
  micro_batch_size: {8: 32, 16: 32, 32: 16, 64: 8, 128: 4, 256: 4, 512: 4, 1024: 4}
  num_workers: {8: 0, 16: 0, 32: 0, 64: 0, 128: 1, 256: 1, 512: 2, 1024: 2}

model:
  lr: 0.001
  beta1: 0.0
  beta2: 0.99
  average_decay: 0.999
  augment: []
  critic_width: 1
  guide: null
  reconstruction: null
  network: {latent_size: 512, channel_base: 16384, max_channels: 512, components: null, clip: false}
