from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pipeline import EvalContext, EvalSpec, hookimpl

if TYPE_CHECKING:  # Importing torch late keeps every command quick to start.
    from torchmetrics import Metric


class MyEvalEval(EvalSpec):
    """Scores calibration for classes, and the relative error for values."""

    split: Literal["train", "validation", "test"] = "validation"
    """The split to score, unless `path` is set."""

    def build_metrics(self, context: EvalContext) -> dict[str, Metric]:
        """Each gets probabilities and class indices, or values in their own units."""
        from torchmetrics import classification, regression

        if context.schema.task == "regression":
            return {"relative_error": regression.MeanAbsolutePercentageError()}
        classes = context.schema.outputs
        return {"calibration": classification.MulticlassCalibrationError(classes)}


@hookimpl
def pipeline_components() -> dict[str, type[EvalSpec]]:
    return {
        "my_eval": MyEvalEval,
    }
