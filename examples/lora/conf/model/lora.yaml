# @package _global_
max_epochs: 3
model:
  _target_: lora_finetuning.LoraLanguageModel
  pretrained: distilbert/distilgpt2  # a causal language model on the Hugging Face Hub, or its folder
  rank: 8
  alpha: 16
  dropout: 0.05
  lr: 0.0005
