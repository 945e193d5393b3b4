defaults:
  - _self_
  - data: digits
  - model: digits
  - callbacks: default
  - logger: csv
  - trainer: default
  - paths: default

seed: 7
