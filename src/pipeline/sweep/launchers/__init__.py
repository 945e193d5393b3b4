"""Where a sweep's trials run: on this machine, on Ray, or through any launcher of Hydra's.

A Hydra launcher plugin needs no code here, since `hydra.py` drives it. To add a launcher that takes
trials one by one:

1. Subclass `Executor`, from `executor.py`, in a new file beside `local.py`.
2. Subclass `LocalLauncher` in `src/hydra_plugins/pipeline_sweep/plugins.py`. The class needs only a
   name, as `RayLauncher` shows.
3. In `core/config/choices.py`, write its options, and list them with that name in `CHOICES`.
4. Return the executor for that name from `create_executor` in `sweep/schedule.py`.
"""
