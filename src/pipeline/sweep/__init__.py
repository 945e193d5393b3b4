"""Many runs from one command. Start reading at `start.py`, and then at `driver.py`.

`grid.py` and `search.py` choose the trials, and `launchers/` decides where they run.
"""
