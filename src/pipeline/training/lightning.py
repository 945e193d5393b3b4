"""Moved to pipeline.lightning.fit."""

from pipeline.lightning.fit import fit as fit
