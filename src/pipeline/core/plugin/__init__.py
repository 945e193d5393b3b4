"""Spec base classes, hooks and plugin discovery. Nothing here imports torch."""
