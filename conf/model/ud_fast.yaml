# @package _global_
max_ticks: 80000
max_epochs: 120

trainer:
  gradient_clip_val: 1.0

model:
  _target_: koja.recipes.ud.biaffine.module.BiaffineModule
  backbone: FacebookAI/xlm-roberta-base  # only its tokenizer and its embeddings are used
  lr: 4e-3
  warmup: 0.05
  decay: linear
  weight_decay: 0.01
  beta2: 0.95
  network:
    _target_: koja.recipes.ud.fast.parser.FastParser
    character_width: 64
    word_width: 192
    word_layers: 2
    dropout: 0.3
