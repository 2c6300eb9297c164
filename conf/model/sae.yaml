# @package _global_
max_ticks: 3000000
max_epochs: 12

trainer:
  gradient_clip_val: 1.0

model:
  _target_: koja.recipes.text.module.SaeModule
  lr: 1e-3
  warmup: 0.02
  decay: linear
  weight_decay: 0.0
  beta2: 0.99
  l1_weight: 2.0            # for kind=l1
  dead_after_tokens: 30000  # a latent silent for so long is dead,
  auxiliary_k: 64           # and this many dead ones learn from each token's error,
  auxiliary_weight: 0.03125
  indexed_tokens: 250000    # of the training text, searched for each feature's examples
  network:
    _target_: koja.recipes.text.network.TextAutoencoder
    latents: 4096
    kind: top_k  # or batch_top_k, or l1
    k: 32
