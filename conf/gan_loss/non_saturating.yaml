# @package model.loss
_target_: koja.recipes.images.losses.NonSaturatingLoss
r1_weight: 0.3
r1_every: 8  # steps
