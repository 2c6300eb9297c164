# @package _global_
# The reference set-up of Koichi Yasuoka's ud-embeds. It wants a GPU.
defaults:
  - override /data: ud
  - override /model: ud_embeds

max_epochs: 3

checkpoint:
  keep: 2

data:
  treebank: UD_Japanese-GSDLUW
  batch_size: 1
  micro_batch_size: 1
  max_length: 8192

model:
  backbone: LiquidAI/LFM2-1.2B
  lr: 5e-5
