"""Compares optimizers: the same tuning for each, then shared fresh seeds, then a verdict.

`start.py` runs the steps: `request`, `plan`, `stages` with `tuning`, `experiment_results`, and
`report`.
"""
