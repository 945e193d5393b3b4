"""Moved to TrainerSpec.evaluators."""

import functools
from typing import Any

from pipeline.evaluation.evaluator import build_evaluators


def evaluators_for(config: Any, data: Any, model: Any, loss: Any) -> Any:
    build = functools.partial(build_evaluators, loss=loss)
    return config.trainer.evaluators(config, data, model, build)
