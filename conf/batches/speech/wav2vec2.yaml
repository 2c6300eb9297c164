backbone: facebook/wav2vec2-base-960h  # NAME or NAME@REVISION on the Hugging Face Hub, or a folder
features: waveform
sample_rate: 16000
frames_per_output: 2
max_frames: 1600
max_validation_clips: 64
