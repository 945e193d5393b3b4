"""The built-in networks, the loss, and the way a run's model is built and checked."""
