# @package _global_
# A plain GAN: one small critic and no reconstruction. It needs no download.
defaults:
  - override /data: images

data:
  images_per_stage: {8: 24000, 16: 96000, 32: 200000}
  fade_share: 0.5

model:
  lr: 0.008
  critic_width: 1
  guide: null
  reconstruction: null
  network: {channel_base: 512, max_channels: 32, components: null, clip: false}
