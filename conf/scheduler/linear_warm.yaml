defaults: [linear]

warmup_steps: 50
