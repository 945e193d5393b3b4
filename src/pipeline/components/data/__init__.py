"""The data plugins. Each specs.py is free of torch, and imports its loader when a run needs it."""
