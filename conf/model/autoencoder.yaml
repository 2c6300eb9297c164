# @package _global_
defaults:
  - /names/autoencoder@_global_
