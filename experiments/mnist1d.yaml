# @package _global_
# A CNN on MNIST-1D. It needs `pip install mnist1d`, which generates the data.
defaults:
  - override /data: mnist1d
  - override /model: cnn_mnist1d
  - override /optimizer: adamw_mnist1d
  - override /scheduler: linear_warm

trainer:
  max_epochs: 10
