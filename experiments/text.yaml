# @package _global_
# A small transformer that predicts the next byte. Set data.path to use your own file.
defaults:
  - override /data: text
  - override /optimizer: adamw_text
  - override /scheduler: linear_warm

data:
  batch_size: 16
trainer:
  max_steps: 1500
objective: validation/bits_per_byte
eval:
  validation:
    every_n_steps: 150
