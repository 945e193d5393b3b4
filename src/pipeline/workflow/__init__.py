"""Workflows: stages that call a function or a command, and are reused while nothing has changed.

`definition.py` reads the stages, and `driver.py` orders them. `cache.py` decides whether one is
reused, and `job.py` runs one in a process of its own. Each kind of stage is an `Action`.
"""
