"""What Python programs and notebooks call."""

from pipeline.api.results import Run as Run
