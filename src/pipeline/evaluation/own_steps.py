"""Moved to TrainerSpec.evaluators."""

from pipeline.lightning.evaluation import evaluators_for as evaluators_for
