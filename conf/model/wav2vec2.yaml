# @package _global_
max_ticks: 2000
max_epochs: 10

trainer:
  gradient_clip_val: 1.0

model:
  _target_: koja.recipes.speech.module.CtcModule
  lr: 1e-4
  warmup: 0.1
  decay: linear
  weight_decay: 0.0
  beta2: 0.98
  augment:
    _target_: koja.recipes.speech.augment.Augment
    speed: 0.1
    warp: 0.0
    colour: 0.0
    band_masks: 1
    band_mask_share: 0.05
    time_masks_per_second: 0.5
    time_mask_frames: 12
    ramp: 0.0
  network:
    _target_: koja.recipes.speech.wav2vec2.Wav2Vec2Recogniser
    frozen_layers: 6  # 0 trains the whole Transformer, which wants a GPU
    beam: 12
    lm_weight: 0.5
    letter_bonus: 0.5
