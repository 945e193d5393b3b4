"""The data plugins. Specs and forms import NumPy and torch late, so that commands start fast."""
