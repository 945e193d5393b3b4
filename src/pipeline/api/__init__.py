"""What Python programs and notebooks call."""

from pipeline.api.job import run_composed as run_composed
from pipeline.api.run import Run as Run
