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
  name: my_data
  task: null
  batch_size: 128
  shuffle: true
  split_seed: 0
  validation: 0.1
  test: 0.1
  standardize: true
  class_weights: null
  rows: 2000
  noise: 0.3
model:
  name: my_model
  loss: null
  init_from: null
  new_head: false
  width: 4
trainer:
  name: lightning
  max_steps: 4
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
  name: my_optimizer
  lr: 0.001
  weight_decay: 0.0
  regularization: l2
  groups: []
  beta: 0.99
scheduler:
  name: my_scheduler
  warmup_steps: 20
monitor:
  progress:
    name: progress
    line_seconds: 10.0
  early_stopping:
    name: early_stopping
    metric: null
    patience: 10
    min_delta: 0.0
  my_monitor:
    name: my_monitor
    limit: 0.1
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
  my_eval:
    name: my_eval
    split: validation
    path: null
    metrics: null
    every_n_steps: null
    sample_1_of_n: 1
    export: false
exporter:
  my_exporter:
    name: my_exporter
