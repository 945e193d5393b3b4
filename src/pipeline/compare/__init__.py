"""Compares optimizers: the same tuning for each, then shared fresh seeds, then a verdict."""
