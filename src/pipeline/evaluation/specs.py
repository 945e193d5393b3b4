"""The built-in eval specs. `+eval.NAME.path=FILE` makes a plain EvalSpec."""

from typing import Literal

from pipeline.plugin.evaluation import EvalSpec
from pipeline.plugin.hooks import hookimpl


class Validation(EvalSpec):
    """Scores the validation split during training."""

    split: Literal["validation"] = "validation"
    """The split to score, unless `path` is set."""


class Test(EvalSpec):
    """Scores the test split once, on the kept weights."""

    split: Literal["test"] = "test"
    """The split to score, unless `path` is set."""


class EvalOnTrain(EvalSpec):
    """Scores the training rows in eval mode, with no augmentation."""

    split: Literal["train"] = "train"
    """The split to score, unless `path` is set."""


@hookimpl
def pipeline_components() -> dict[str, type[EvalSpec]]:
    return {"validation": Validation, "test": Test, "eval_on_train": EvalOnTrain}
