"""Training on examples that arrive one at a time, from Python."""
