# @package _global_
# A few seconds, offline, on a language model that is made from the text itself. For tests.
defaults:
  - override /data: text

threads: 1
max_ticks: 5760
max_epochs: null
validation:
  every_ticks: 2000

data:
  backbone: {model_type: gpt2, vocab_size: 512, n_embd: 32, n_layer: 2, n_head: 2, n_positions: 256}
  context: 32
  max_validation_tokens: 1000
  batch_size: 96
  micro_batch_size: 32

model:
  lr: 2e-2
  dead_after_tokens: 192
  auxiliary_k: 8
  indexed_tokens: 4000
  network: {latents: 128, k: 4}
