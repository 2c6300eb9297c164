# @package _global_
# One small critic and no pretrained network, so it needs no download.
defaults:
  - override /data: images

data:
  images_per_stage: {8: 24000, 16: 96000, 32: 200000}
  fade_share: 0.5

model:
  lr: 0.008
  critic_width: 1
  guide: null
  network: {channel_base: 512, max_channels: 32}
