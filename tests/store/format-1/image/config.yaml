seed: 0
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
  run_name: null
  tags: {}
  git_diff: true
  log_every_n_steps: 50
data:
  name: images
  task: null
  batch_size: 4
  shuffle: true
  split_seed: 0
  validation: 0.1
  test: 0.1
  crop: 0
  flip: true
  class_weights: null
  path: photos
  size: null
  resize: crop
  channels: null
  in_memory: null
model:
  name: cnn
  loss: null
  init_from: null
  new_head: false
  channels:
  - 2
  kernel_size: 3
  dimensions: null
  global_pool: false
  hidden: []
  dropout: 0.0
  batch_norm: true
trainer:
  name: lightning
  max_steps: 3
  max_epochs: null
  threads: null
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
  name: constant
  warmup_steps: 0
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
exporter: {}
