# @package _global_
defaults:
  - /names/tables@data
  - override /model: diffuser

recipe: names
data:
  _target_: koja.recipes.names.data.PairedNames
  batch_size: 512
  micro_batch_size: 256
