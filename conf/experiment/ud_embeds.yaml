# @package _global_
# The ud-embeds method on a backbone that knows 104 languages and is small enough for a CPU.
defaults:
  - override /data: ud
  - override /model: ud_embeds

max_ticks: 2000

data:
  batch_size: 1
  micro_batch_size: 1

model:
  backbone: distilbert/distilbert-base-multilingual-cased
  lr: 1.5e-4
  head_lr_scale: 20
  warmup: 0.03
