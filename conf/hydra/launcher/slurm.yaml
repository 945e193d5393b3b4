# pipeline train -m hydra/launcher=slurm hydra.launcher.partition=NAME ...
# Needs the slurm extra, and this project on a file system that the nodes share.
defaults:
  - submitit_slurm

name: pipeline
partition: null
cpus_per_task: 4
gpus_per_node: null
mem_gb: 16
timeout_min: 240
# A trial gets this many seconds before its time is up, to save a checkpoint and requeue.
signal_delay_s: 120
# How often it may run out of time and go on. Preemptions do not count.
max_num_timeout: 20
array_parallelism: 64
stderr_to_stdout: true
