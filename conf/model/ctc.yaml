# @package _global_
max_ticks: 75000
max_epochs: 60

trainer:
  gradient_clip_val: 1.0

model:
  _target_: koja.recipes.speech.module.CtcModule
  lr: 3e-3
  warmup: 0.1
  decay: linear
  weight_decay: 0.1
  beta2: 0.98
  augment:
    _target_: koja.recipes.speech.augment.Augment
    speed: 0.15
    warp: 0.08
    colour: 0.3
    band_masks: 2
    band_mask_share: 0.2
    time_masks_per_second: 1.5
    time_mask_frames: 12
    ramp: 0.5
  network:
    _target_: koja.recipes.speech.convolutional.ConvolutionalRecogniser
    channels: 32
    width: 144
    convolutions: 4
    kernel: 11
    lstms: 1
    dropout: 0.1
    beam: 12
    lm_weight: 0.5
    letter_bonus: 0.5
