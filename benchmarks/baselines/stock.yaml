path: ???
store: sqlite:///mlflow.db
accelerator: cpu
lr: 0.001
seed: 0
