_target_: src.models.classifier.Classifier

net:
  _target_: src.models.dense.DenseNet
  width: 32
  dropout: 0.1

optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 0.01

scheduler:
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  _partial_: true
  patience: 1
