"""Compares optimizers: the same tuning for each, then shared fresh seeds, then a verdict.

`start.py` runs the steps: `request`, `plan`, `stages` with `tuning`, `experiment_results`,
`timing`, `speedup`, and `report` with `tables` and `studies`.
"""
