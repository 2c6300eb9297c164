# @package _global_
defaults:
  - /names/tables@data
  - override /model: autoencoder

recipe: names
data:
  _target_: koja.recipes.names.data.SingleNames
  languages: [ko, ja]
  batch_size: 512
  micro_batch_size: 512  # fastest on one device; lower it to use several
