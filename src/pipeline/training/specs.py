"""Moved to pipeline.lightning.specs."""

from pipeline.lightning.specs import Lightning as Lightning
