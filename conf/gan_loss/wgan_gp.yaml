# @package model.loss
_target_: koja.recipes.images.losses.WassersteinLoss
penalty_weight: 10.0
drift: 0.001
