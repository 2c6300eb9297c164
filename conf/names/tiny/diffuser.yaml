defaults:
  - autoencoder@stage1

max_ticks: 576
max_epochs: null

data: {batch_size: 24, micro_batch_size: 8}

model:
  lr: 1e-2
  network:
    bridge: {width: 16, dropout: 0.1, memory_cells: 32, sampling_steps: 2}
