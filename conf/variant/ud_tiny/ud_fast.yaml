data:
  pieces: 500
  piece_width: 8

model:
  backbone:
    model_type: bert
    hidden_size: 16
    intermediate_size: 32
    num_hidden_layers: 1
    num_attention_heads: 2
    max_position_embeddings: 128
  network: {character_width: 24, word_width: 48, word_layers: 1, dropout: 0.1}
