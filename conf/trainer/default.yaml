# Arguments of Lightning's Trainer, and tf32. Add others with +trainer.NAME=VALUE.
accelerator: cpu
devices: 1
num_nodes: 1
strategy: auto  # or fsdp
precision: 32-true
tf32: null  # on a GPU, round the inputs of float32 products to 10 bits; by default only in convolutions
gradient_clip_val: null
gradient_clip_algorithm: null
deterministic: null
benchmark: null
detect_anomaly: false
profiler: null
max_time: null  # DD:HH:MM:SS, HH:MM:SS or seconds, from each start; the run saves and exits with code 75
limit_val_batches: null
num_sanity_val_steps: 0
enable_progress_bar: true
enable_model_summary: false
