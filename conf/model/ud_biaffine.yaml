# @package _global_
max_ticks: 50000
max_epochs: 60

trainer:
  gradient_clip_val: 1.0

model:
  _target_: koja.recipes.ud.biaffine.module.BiaffineModule
  backbone: FacebookAI/xlm-roberta-base  # NAME or NAME@REVISION on the Hugging Face Hub, or a folder
  encoder:
    layers: 8         # those above are dropped
    mixed_layers: 4   # the mean of this many of the last is read
    fine_tune: false  # a frozen encoder reads each sentence once, into the cache; training it wants a GPU
    lr_scale: 0.02    # its learning rate if it is trained, as a share of lr
  lr: 3e-3
  warmup: 0.05
  decay: linear
  weight_decay: 0.01
  beta2: 0.95
  network:
    _target_: koja.recipes.ud.biaffine.parser.BiaffineParser
    character_width: 128
    word_width: 384
    word_layers: 2
    dropout: 0.35
