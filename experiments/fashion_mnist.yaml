# @package _global_
# A small CNN on Fashion-MNIST. The data comes from plugins/fashion_mnist.py.
defaults:
  - override /data: fashion_mnist
  - override /model: cnn_fashion
  - override /optimizer: adamw_fashion
  - override /scheduler: linear_warm

data:
  batch_size: 64
trainer:
  max_epochs: 3
