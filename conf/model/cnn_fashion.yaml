defaults: [cnn]

channels: [16, 32]
