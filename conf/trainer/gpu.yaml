# One GPU. For an exact resume, add trainer.deterministic=true or bitwise=true.
defaults:
  - default

accelerator: gpu
precision: bf16-mixed
tf32: true
