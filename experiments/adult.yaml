# @package _global_
# An MLP on the Adult census table. Set data.path to your copy, a CSV file with a header.
defaults:
  - override /data: table
  - override /model: mlp_adult
  - override /optimizer: adamw_adult
  - override /scheduler: cosine

data:
  path: ???
  target: income
  batch_size: 256
trainer:
  max_epochs: 10
