# Every GPU of this machine, each with a slice of the weights, the gradients and the optimiser's state.
defaults:
  - ddp

strategy: fsdp
