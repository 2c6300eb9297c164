# @package _global_
# Fine-tunes the upper half of a pretrained English wav2vec2. For another, set data.backbone.
defaults:
  - override /data: speech
  - override /model: wav2vec2
