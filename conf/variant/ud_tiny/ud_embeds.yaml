model:
  backbone:
    model_type: lfm2
    hidden_size: 32
    intermediate_size: 64
    block_auto_adjust_ff_dim: false
    num_hidden_layers: 2
    layer_types: [conv, full_attention]
    num_attention_heads: 2
    num_key_value_heads: 1
