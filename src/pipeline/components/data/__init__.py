"""Data plugins. Each specs.py imports nothing heavy; the rest loads when a run needs it."""
