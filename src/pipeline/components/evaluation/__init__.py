"""Eval specs, and the scoring of a model on their rows."""
