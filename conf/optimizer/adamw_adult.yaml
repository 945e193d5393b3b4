defaults: [adamw]

lr: 0.003
