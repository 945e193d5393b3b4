clean:
  call: prepare.clean
  arguments: {raw: "${file:raw.csv}", recent_from: 2025}
pretrain:
  train: [experiment=churn, "data.path=${stage:clean}/earlier.csv"]
tune:
  train:
    - experiment=churn
    - data.path=${stage:clean}/recent.csv
    - model.init_from=${stage:pretrain}
    - optimizer.lr=0.001,0.01
    - exporter=[mlflow]
release:
  promote: ["${stage:tune}", churn@champion]
serve:
  call: serving.ask_server
  arguments: {model: "${stage:release}", rows: "${file:new.csv}"}
