# The preset's stage 1 alone, with its stage-2 keys cleared.
defaults:
  - /names/tiny/autoencoder@_here_

stage1: null
model:
  network: {bridge: null}
