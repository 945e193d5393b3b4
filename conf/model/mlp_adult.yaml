defaults: [mlp]

dropout: 0.2
