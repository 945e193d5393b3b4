defaults:
  - override /data: table
  - override /exporter: []

data:
  target: left
  batch_size: 32
  validation: 0.2
  test: 0.2
model:
  hidden: [32]
trainer:
  max_epochs: 20
