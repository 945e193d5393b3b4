# Small enough for a laptop, with nothing to download.
shared:
  - scheduler=linear
  - scheduler.warmup_steps=20
  # Only the weights at the end of the schedule are scored. `curve` is for the charts.
  - eval.validation.every_n_steps=1000000000
  - +eval.curve.split=validation
  - +eval.curve.every_n_steps=50
workloads:
  mlp:
    - data=generated
    - data.problem=clusters
    - data.validation=0.1
    - data.test=0.25
    - data.batch_size=64
    - model=mlp
    - model.hidden=[64,64]
    - trainer.max_steps=400
  regression:
    - data=generated
    - data.problem=friedman
    - data.validation=0.1
    - data.test=0.25
    - data.batch_size=64
    - model=mlp
    - model.hidden=[32,32,32,32]
    - trainer.max_steps=300
  cnn:
    - data=generated
    - data.problem=patterns
    - data.validation=0.05
    - data.test=0.2
    - data.batch_size=32
    - model=cnn
    - model.channels=[16,16]
    - model.kernel_size=5
    - model.global_pool=true
    - model.hidden=[]
    - trainer.max_steps=200
  transformer:
    - data=text
    - data.context_length=32
    - data.validation=0.03
    - data.test=0.1
    - data.batch_size=8
    - model=transformer
    - model.layers=1
    - model.width=32
    - model.heads=2
    - trainer.max_steps=200
