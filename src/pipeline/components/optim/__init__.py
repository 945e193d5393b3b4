"""Optimizers, schedules and modifiers: specs without torch, beside the code that they build.

The built-in ones are in `specs.py`, `scheduler_specs.py` and `modifier_specs.py`. A new optimizer
goes in `specs.py` with its formula, since `rule.py` only runs any formula as a torch optimizer.

To follow a run's optimizer, start reading at `build.py`, and then at `update.py`.
"""
