"""One amount or several for each row."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pipeline.components.tasks import check_loss
from pipeline.core.errors import UserError
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.task import Criterion, Direction, Task, to_double

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

LARGEST_TARGET = 1e15
"""A held-out target beyond this many standard deviations would make the float32 loss infinite."""


class Regression(Task):
    """One amount or several for each row."""

    predicts_amounts = True
    plot = "residuals"
    _origin: Tensor | None = None

    @classmethod
    def claim(cls, values: NDArray[Any]) -> int:
        return int(values.dtype.kind in "iuf")

    @classmethod
    def fit(cls, values: NDArray[Any]) -> dict[str, Any]:
        if values.dtype.kind not in "iufb":
            example = str(values.flat[0])
            raise UserError(f"data.task=regression needs numbers, but a target is {example!r}.")
        columns = values.reshape(len(values), -1).astype("float64")
        mean, deviation = mean_and_deviation(columns)
        return {
            "outputs": columns.shape[1],
            "target_mean": tuple(mean.tolist()),
            "target_scale": tuple(scale or 1.0 for scale in deviation.tolist()),
        }

    def encode(self, values: NDArray[Any], source: str) -> NDArray[Any]:
        schema, columns = self.schema, values.reshape(len(values), -1)
        if columns.shape[1] != schema.outputs or columns.dtype.kind not in "iufb":
            raise UserError(f"{source} must have {schema.outputs} number(s) as each row's target.")
        scaled: NDArray[Any] = (columns - schema.target_mean) / schema.target_scale
        return scaled.clip(-LARGEST_TARGET, LARGEST_TARGET).astype("float32")

    def example_targets(self, rows: int) -> Tensor:
        import torch

        return torch.linspace(0, 1, rows * self.schema.outputs).view(rows, -1)

    def scale(self, values: Tensor) -> Tensor:
        values = to_double(values)
        mean, scale = map(values.new_tensor, (self.schema.target_mean, self.schema.target_scale))
        return ((values - mean) / scale).float()

    def unscale(self, values: Tensor) -> Tensor:
        values = to_double(values)
        mean, scale = map(values.new_tensor, (self.schema.target_mean, self.schema.target_scale))
        return values * scale + mean

    def default_loss(self) -> Criterion:
        from torch.nn import functional

        return functional.mse_loss

    def loss_inputs(
        self, criterion: Criterion, outputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        # A user's own data is not scaled, so its targets may be probabilities or counts.
        if {*self.schema.target_mean} != {0} or {*self.schema.target_scale} != {1}:
            check_loss(criterion, "amounts", "regression on standardised targets", "L1Loss")
        return outputs, targets

    @property
    def directions(self) -> Mapping[str, Direction]:
        return {"rmse": "min", "mae": "min", "r2": "max"}

    def terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        import torch

        values = to_double(targets.reshape(len(targets), -1))
        errors = to_double(outputs.reshape(len(targets), -1)) - values
        # Measured from the first row, so that a constant target has a variance of exactly 0.
        self._origin = values[0] if self._origin is None else self._origin
        shifted = values - self._origin
        return torch.cat([errors.square(), errors.abs(), shifted, shifted.square()], dim=1)

    def scores(self, means: Tensor) -> dict[str, float]:
        squared, absolute, mean, square = means.view(4, -1)
        scale = means.new_tensor(self.schema.target_scale)
        variance = square - mean.square()
        return {
            "rmse": float((squared.sqrt() * scale).mean()),
            "mae": float((absolute * scale).mean()),
            "r2": float((1 - squared / variance).where(variance > 0, math.nan).mean()),
        }

    def metric_inputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        predicted, actual = (
            self.unscale(values.reshape(len(targets), -1)).squeeze(1)
            for values in (outputs.nan_to_num(), targets)
        )
        return predicted, actual

    def metric_arguments(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {"num_outputs": self.schema.outputs}

    def constant_outputs(self, targets: Tensor, weights: Tensor) -> Tensor:
        return weights @ targets.reshape(len(targets), -1).double() / weights.sum()

    def fit_boosting(
        self, inputs: NDArray[Any], targets: NDArray[Any], weights: NDArray[Any], **options: Any
    ) -> Callable[[NDArray[Any]], NDArray[Any]]:
        import numpy as np
        from sklearn.ensemble import HistGradientBoostingRegressor

        models = [
            HistGradientBoostingRegressor(**options).fit(inputs, column, sample_weight=weights)
            for column in targets.reshape(len(targets), -1).T
        ]
        return lambda rows: np.stack([model.predict(rows) for model in models], axis=1)

    def answer(self, outputs: Tensor) -> dict[str, Tensor]:
        values = self.unscale(outputs.unsqueeze(1) if outputs.ndim == 1 else outputs)
        return {"prediction": values.squeeze(1) if self.schema.outputs == 1 else values}

    @property
    def answer_columns(self) -> dict[str, list[str]]:
        if self.schema.outputs == 1:
            return {}
        names = self.schema.target_names or range(self.schema.outputs)
        return {"prediction": [f"prediction_{name}" for name in names]}


def mean_and_deviation(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns both for each column, even of values such as 1e155, whose squares overflow."""
    import numpy as np

    # Dividing by a power of two changes no digit.
    unit = np.ldexp(0.5, np.frexp(np.abs(values).max(0))[1])
    return (values / unit).mean(0) * unit, (values / unit).std(0) * unit


@hookimpl
def pipeline_components() -> dict[str, type[Task]]:
    return {"regression": Regression}
