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
  run_name: optimizer=sgd optimizer.lr=3.0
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
  name: linear
  loss: null
  init_from: null
  new_head: false
trainer:
  name: stacked
  max_steps: 6
  max_epochs: null
  threads: 1
  accelerator: auto
  gradient_clip_val: null
  gradient_clip_algorithm: norm
  batched: null
  trials_per_stack: 16
optimizer:
  name: sgd
  lr: 3.0
  weight_decay: 0.0
  regularization: l2
  groups: []
  momentum: 0.9
  nesterov: false
scheduler:
  name: constant
  warmup_steps: 0
monitor:
  progress:
    name: progress
    line_seconds: 10.0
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
  - exporter
  - model
  - monitor
  - optimizer
  - optimizer.lr
  - seed
  - trainer
  - trainer.max_steps
  references: {}
