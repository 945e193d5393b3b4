seed: 1
objective: validation/loss
direction: null
export_name: final
checkpoint:
  every_n_steps: null
  every_seconds: 60.0
  keep: 2
tracking:
  uri: null
  experiment: null
  run_name: seed=1
  tags: {}
  git_diff: true
  log_every_n_steps: 50
data:
  name: table
  task: null
  batch_size: 128
  shuffle: true
  split_seed: 0
  validation: 0.1
  test: 0.1
  path: people.csv
  target: label
  exclude: []
  weight: null
  class_weights: null
  numeric: standard
  columns: {}
  missing: []
  not_missing: []
  decimal: null
  date_format: null
  delimiter: null
  skip_rows: null
  encoding: utf-8
  stream: null
  shuffle_pool: 100000
model:
  name: mlp
  loss: null
  init_from: null
  new_head: false
  hidden:
  - 4
  dropout: 0.0
  batch_norm: false
trainer:
  name: lightning
  max_steps: 3
  max_epochs: null
  threads: 1
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: norm
  callbacks: []
  compile: false
optimizer:
  name: adamw
  lr: 0.001
  weight_decay: 0.01
  groups: []
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
scheduler:
  name: cosine
  warmup_steps: 0
  final_factor: 0.0
monitor:
  progress:
    name: progress
    line_seconds: 10.0
  early_stopping:
    name: early_stopping
    metric: null
    patience: 10
    min_delta: 0.0
eval:
  validation:
    name: validation
    split: validation
    path: null
    metrics: null
    every_n_steps: null
    sample_1_of_n: 1
    export: false
  test:
    name: test
    split: test
    path: null
    metrics: null
    every_n_steps: null
    sample_1_of_n: 1
    export: false
exporter:
  onnx:
    name: onnx
