# @package _global_
# A few seconds on the embedded sample, for tests.
defaults:
  - override /data: images

threads: 1
validation:
  every_ticks: 100

data:
  max_resolution: 16
  images_per_stage: {8: 120, 16: 90}
  batch_size: {8: 12, 16: 6, 32: 6, 64: 6, 128: 6, 256: 6, 512: 6, 1024: 6}
  micro_batch_size: {8: 4, 16: 2, 32: 2, 64: 2, 128: 2, 256: 2, 512: 2, 1024: 2}
  fade_share: 0.5
  validation_images: 8
  feature_images: 32

model:
  augment: [colour, translation, cutout]
  critic_width: 1
  guide: {backbone: random, resolution: 32, width: 4}
  network: {latent_size: 8, channel_base: 128, max_channels: 16, components: 12}
