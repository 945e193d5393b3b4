"""Predicts, scores and exports with a stored run, from its folder alone."""
