"""What Python programs and notebooks call."""

from pipeline.api.run import Run as Run
