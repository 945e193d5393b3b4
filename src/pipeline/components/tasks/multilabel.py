"""Any number of labels for each row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pipeline.components.tasks import check_loss
from pipeline.components.tasks.classification import boosted_logits
from pipeline.core.errors import UserError
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.task import Criterion, Direction, Task

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


class Multilabel(Task):
    """Any number of labels for each row: a column of 1 and 0 for each."""

    output_meaning = "one logit per label"

    @classmethod
    def claim(cls, values: NDArray[Any]) -> int:
        return 3 if values.ndim == 2 and values.dtype.kind == "b" else 0

    @classmethod
    def fit(cls, values: NDArray[Any]) -> dict[str, Any]:
        if values.ndim != 2 or values.shape[1] < 2:
            raise UserError(
                "data.task=multilabel needs a target column of 1 and 0 for each label, as in "
                "'data.target=[a,b]'. For one label, leave data.task out."
            )
        return {"outputs": values.shape[1]}

    def encode(self, values: NDArray[Any], source: str) -> NDArray[Any]:
        if values.shape[1:] != (self.schema.outputs,):
            raise UserError(f"{source} must have {self.schema.outputs} labels for each row.")
        rows, columns = ((values != 0) & (values != 1)).nonzero()
        if len(rows):
            raise UserError(
                f"{source}: the target '{self._names[columns[0]]}' holds "
                f"{values[rows[0], columns[0]]}, but a label of a multilabel task is 1 or 0."
            )
        return values.astype("float32")

    def example_targets(self, rows: int) -> Tensor:
        import torch

        sums = torch.arange(rows)[:, None] + torch.arange(self.schema.outputs)
        return sums.remainder(2).float()

    def default_loss(self) -> Criterion:
        from torch.nn import functional

        return functional.binary_cross_entropy_with_logits

    def loss_inputs(
        self, criterion: Criterion, outputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        check_loss(criterion, "logits", "a multilabel task", "BCEWithLogitsLoss")
        return outputs, targets

    @property
    def directions(self) -> Mapping[str, Direction]:
        return {"accuracy": "max", "exact_match": "max"}

    @property
    def default_metrics(self) -> list[str]:
        return [*self.directions, "f1"]

    def terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        import torch

        correct = ((outputs > 0) == (targets > 0)).float()
        return torch.stack([correct.mean(1), correct.amin(1)], dim=1)

    def scores(self, means: Tensor) -> dict[str, float]:
        return dict(zip(self.directions, means.tolist(), strict=True))

    def metric_inputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return outputs.sigmoid().nan_to_num(), targets.long()

    def metric_arguments(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {"task": "multilabel", "num_labels": self.schema.outputs}

    def constant_outputs(self, targets: Tensor, weights: Tensor) -> Tensor:
        return (weights @ targets.double() / weights.sum()).logit(eps=1e-7)

    def fit_boosting(
        self, inputs: NDArray[Any], targets: NDArray[Any], weights: NDArray[Any], **options: Any
    ) -> Callable[[NDArray[Any]], NDArray[Any]]:
        import numpy as np

        models = [boosted_logits(inputs, on.astype(int), weights, 2, options) for on in targets.T]
        return lambda rows: np.hstack([np.diff(model(rows)) for model in models])

    def answer(self, outputs: Tensor) -> dict[str, Tensor]:
        prediction = (outputs > 0).long()
        return {"prediction": prediction, "probabilities": outputs.sigmoid(), "logits": outputs}

    @property
    def answer_columns(self) -> dict[str, list[str]]:
        return {
            "prediction": [f"prediction_{name}" for name in self._names],
            "probabilities": [f"probability_{name}" for name in self._names],
        }

    def margin(self, logits: Tensor) -> Tensor:
        return logits.abs()

    @property
    def _names(self) -> list[str]:
        return list(map(str, self.schema.target_names or range(self.schema.outputs)))


@hookimpl
def pipeline_components() -> dict[str, type[Task]]:
    return {"multilabel": Multilabel}
