# @package _global_
# A small parser that runs no encoder, and so is quick on one core.
defaults:
  - override /data: ud
  - override /model: ud_fast
