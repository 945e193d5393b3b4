"""Images, from a folder per class or from arrays."""
