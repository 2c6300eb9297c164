# @package _global_
# The original method's sizes and losses. It wants a GPU. Add data=stage1 to train the autoencoders alone.
defaults:
  - /names/reference/diffuser@_global_
  - override /data: stage2
