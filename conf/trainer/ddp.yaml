# Every GPU of this machine, each with the whole model. Give a step at least as many micro-batches.
defaults:
  - gpu

devices: auto
strategy: ddp
