"""Where a sweep's trials run: on this machine, on Ray, or through any launcher of Hydra's.

A Hydra launcher plugin needs no code here, since `hydra.py` drives it. To add a launcher that takes
trials one by one, subclass `Executor` in a new file beside `local.py`, add its options and its
`hydra/launcher` choice to `core/config/choices.py` and its class to `hydra_plugins/pipeline_sweep`,
and return it from `create_executor` in `sweep/schedule.py`.
"""
