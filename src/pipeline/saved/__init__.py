"""A run that was stored: predicts, scores and exports from its folder alone."""

from pipeline.saved.run import Run, load

__all__ = ["Run", "load"]
