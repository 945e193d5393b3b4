_target_: src.data.digits.DigitsDataModule
sizes: [1200, 297, 300]
batch_size: 64
num_workers: 0
