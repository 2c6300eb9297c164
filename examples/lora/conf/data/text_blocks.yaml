_target_: koja.FromDatasets
train:
  _target_: lora_finetuning.TextBlocks
  _partial_: true  # data.path is its first argument
  tokenizer: ${model.pretrained}
  block_tokens: 128
validation:
  _target_: lora_finetuning.TextBlocks
  _partial_: true
  tokenizer: ${model.pretrained}
  block_tokens: ${data.train.block_tokens}
  held_out: true
batch_size: 8
micro_batch_size: 2  # a step has four micro-batches, so up to four devices can share it
