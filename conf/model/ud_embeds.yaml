# @package _global_
max_ticks: null
max_epochs: 3

trainer:
  gradient_clip_val: 1.0

model:
  _target_: koja.recipes.ud.embeds.module.EmbedsModule
  backbone: distilbert/distilgpt2  # NAME or NAME@REVISION on the Hugging Face Hub, or a folder
  first_part_alone: true  # a backbone that looks ahead also learns to find words without the rows
  lr: 3e-4
  head_lr_scale: 1  # the new linear layer's learning rate, as a multiple of lr
  warmup: 0.1
  decay: linear
  weight_decay: 0.0
  beta2: 0.999
  network:
    _target_: koja.recipes.ud.embeds.parser.EmbedsParser
    dropout: 0.1
