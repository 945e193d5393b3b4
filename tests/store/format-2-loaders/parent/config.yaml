seed: 0
objective: validation/loss
direction: null
export_name: final
baseline: constant
checkpoint:
  every_n_steps: 2
  every_seconds: 60.0
  keep: 2
tracking:
  uri: null
  experiment: null
  run_name: null
  tags: {}
  git_diff: true
  log_every_n_steps: 50
  system_metrics: false
data:
  name: table
  task: null
  batch_size: 16
  shuffle: true
  split_seed: 0
  validation: 0.1
  test: 0.1
  folds: null
  fold: null
  path: january.csv
  target: label
  group: null
  time: null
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
  names: null
  sheet: null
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
  max_steps: 6
  max_epochs: null
  threads: null
  accelerator: auto
  gradient_clip_val: null
  gradient_clip_algorithm: norm
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  accumulate_grad_batches: 1
  callbacks: []
  loggers: []
  default_root_dir: null
  compile: false
  min_epochs: null
  fast_dev_run: false
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  overfit_batches: 0
  check_val_every_n_epoch: 1
  val_check_interval: null
  num_sanity_val_steps: null
  deterministic: null
  detect_anomaly: false
  profiler: null
  sync_batchnorm: false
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
  kill:
    name: kill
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
_origin_:
  picked:
  - checkpoint.every_n_steps
  - data
  - data.batch_size
  - data.path
  - data.target
  - exporter
  - model.hidden
  - monitor
  - trainer.max_steps
  references: {}
