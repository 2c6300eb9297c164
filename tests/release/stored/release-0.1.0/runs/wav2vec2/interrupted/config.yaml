recipe: speech
run_dir: /tmp/koja-release/outputs/wav2vec2
resume: null
seed: 0
max_ticks: 24
max_epochs: null
bitwise: false
threads: 1
checkpoint:
  every_ticks: null
  every_seconds: 180
  keep: 1
validation:
  every_ticks: 100000
callbacks: {}
data:
  path: null
  _target_: koja.recipes.speech.data.Speech
  train_path: null
  dev_path: null
  test_path: null
  encoding: null
  path_column: null
  text_column: null
  speaker_column: null
  keys:
    features: null
    labels: null
    text: null
  normalise: false
  features: waveform
  sample_rate: 16000
  mel_bands: 40
  frames_per_output: 2
  ngram_order: 3
  backbone: backbones/wav2vec2
  max_seconds: 30
  max_unusable_share: 0.1
  held_out_share: 0.05
  max_validation_clips: 2
  batch_size: 4
  max_frames: 1600
  micro_batch_size: 2
  mixing: 3
  pool_batches: null
  wav_length: null
  words_length: null
  num_workers: 0
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  tf32: null
  gradient_clip_val: 1.0
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  detect_anomaly: false
  profiler: null
  max_time: null
  limit_val_batches: null
  num_sanity_val_steps: 0
  enable_progress_bar: true
  enable_model_summary: false
logger:
  every_ticks: 1
model:
  _target_: koja.recipes.speech.module.CtcModule
  lr: 0.01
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
    frozen_layers: 1
    beam: 2
    lm_weight: 0.5
    letter_bonus: 0.5
choices:
  data: speech
  experiment: speech_wav2vec2
  logger: jsonl
  model: wav2vec2
  trainer: default
