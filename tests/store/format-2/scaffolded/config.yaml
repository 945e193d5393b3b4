seed: 0
objective: validation/loss
direction: null
export_name: final
baseline: constant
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
  system_metrics: false
data:
  name: my_data
  task: null
  batch_size: 128
  shuffle: true
  split_seed: 0
  validation: 0.1
  test: 0.1
  folds: null
  fold: null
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
_origin_:
  picked:
  - data
  - eval
  - exporter
  - model
  - model.width
  - monitor
  - optimizer
  - scheduler
  - trainer.max_steps
  references: {}
