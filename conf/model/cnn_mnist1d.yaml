defaults: [cnn]

channels: [32, 32, 64]
kernel_size: 5
global_pool: true
hidden: []
