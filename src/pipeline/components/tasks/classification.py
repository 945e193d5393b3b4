"""One class for each row."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pipeline.components.tasks import MOST_CLASSES, check_loss
from pipeline.core.errors import UserError
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.task import Criterion, Direction, Task

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

# Whole numbers with more distinct values than this are amounts, unless data.task says otherwise.
MOST_INFERRED_CLASSES = 20


class Classification(Task):
    """One class for each row."""

    output_meaning = "one logit per class"
    has_classes = True
    plot = "confusion_matrix"

    @classmethod
    def claim(cls, values: NDArray[Any]) -> int:
        import numpy as np

        if values.dtype.kind not in "iuf":
            return 2
        is_whole = values.ndim == 1 and np.all(values == np.round(values))
        return 2 if is_whole and len(np.unique(values)) <= MOST_INFERRED_CLASSES else 0

    @classmethod
    def fit(cls, values: NDArray[Any]) -> dict[str, Any]:
        import numpy as np

        if values.ndim > 1:
            raise UserError("data.task=classification needs one label per row, not several.")
        labels = np.unique(values)
        if len(labels) < 2:
            raise UserError(
                f"Every training row has the label {labels.tolist()[0]!r}, "
                "and classification needs at least two classes."
            )
        if len(labels) > MOST_CLASSES:
            raise UserError(
                f"The target has {len(labels):,} classes, and the limit is {MOST_CLASSES:,}. "
                "If it is an amount, set data.task=regression."
            )
        if labels.dtype.kind == "f" and np.all(labels == np.round(labels)):
            labels = labels.astype(np.int64)
        return {"outputs": len(labels), "labels": tuple(labels.tolist())}

    def encode(self, values: NDArray[Any], source: str) -> NDArray[Any]:
        import numpy as np

        present, codes = np.unique(values, return_inverse=True)
        index_of = {label: index for index, label in enumerate(self.schema.labels)}
        if unknown := [label for label in present.tolist() if label not in index_of]:
            raise UserError(
                f"{source} has labels that the model does not know: {unknown[:5]}. "
                "Correct or remove those rows; or, to train on them from model.init_from, set "
                "model.new_head=true."
            )
        return np.array([index_of[label] for label in present.tolist()], dtype=np.int64)[codes]

    def example_targets(self, rows: int) -> Tensor:
        import torch

        return torch.arange(rows) % self.schema.outputs

    def default_loss(self) -> Criterion:
        from torch.nn import functional

        return functional.cross_entropy

    def loss_inputs(
        self, criterion: Criterion, outputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        from torch import nn

        takes_one_logit = criterion is nn.functional.binary_cross_entropy_with_logits or isinstance(
            criterion, nn.BCEWithLogitsLoss
        )
        if takes_one_logit and self.schema.outputs == 2:
            return outputs[:, 1] - outputs[:, 0], targets.to(outputs.dtype)
        check_loss(criterion, "classes", "one class for each row", "CrossEntropyLoss")
        return outputs, targets

    def widen(self, column: Tensor) -> Tensor:
        import torch

        # The softmax of [0, z] is the sigmoid of z.
        return torch.cat([torch.zeros_like(column), column], 1)

    @property
    def directions(self) -> Mapping[str, Direction]:
        return {"accuracy": "max"}

    def terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.argmax(-1) == targets).unsqueeze(1)

    def scores(self, means: Tensor) -> dict[str, float]:
        return {"accuracy": float(means[0])}

    def metric_inputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return outputs.flatten(0, -2).softmax(1).nan_to_num(), targets.flatten()

    def metric_arguments(self, options: Mapping[str, Any]) -> dict[str, Any]:
        # As in scikit-learn: two classes score the second one, unless an average is asked for.
        is_binary = self.schema.outputs == 2 and not {"average", "top_k"} & set(options)
        return {"task": "binary" if is_binary else "multiclass", "num_classes": self.schema.outputs}

    def constant_outputs(self, targets: Tensor, weights: Tensor) -> Tensor:
        weights = weights.repeat_interleave(targets[0].numel())  # One for each token of a text.
        totals = targets.flatten().bincount(weights, minlength=self.schema.outputs)
        # A class that training lacks counts as half a row, so that its loss is finite.
        totals = totals.where(totals > 0, weights.min() / 2)
        return (totals / totals.sum()).log()

    def fit_boosting(
        self, inputs: NDArray[Any], targets: NDArray[Any], weights: NDArray[Any], **options: Any
    ) -> Callable[[NDArray[Any]], NDArray[Any]]:
        return boosted_logits(inputs, targets, weights, self.schema.outputs, options)

    def fits(self, outputs: Tensor) -> bool:
        return super().fits(outputs) or (
            self.schema.outputs == 2 and outputs.shape[1:] in ((), (1,))
        )

    def answer(self, outputs: Tensor) -> dict[str, Tensor]:
        import numpy as np
        import torch

        logits = outputs.unsqueeze(1) if outputs.ndim == 1 else outputs
        logits = self.widen(logits) if logits.shape[1] < self.schema.outputs else logits
        prediction = logits.argmax(1)
        if self.schema.labels and not self.text_labels:
            labels = torch.from_numpy(np.array(self.schema.labels))
            prediction = labels.to(prediction.device).index_select(0, prediction)
        return {"prediction": prediction, "probabilities": logits.softmax(1), "logits": logits}

    @property
    def text_labels(self) -> tuple[str, ...]:
        return tuple(label for label in self.schema.labels if isinstance(label, str))

    @property
    def answer_columns(self) -> dict[str, list[str]]:
        labels = self.schema.labels or range(self.schema.outputs)
        return {"probabilities": [f"probability_{label}" for label in labels]}


def boosted_logits(
    inputs: NDArray[Any],
    targets: NDArray[Any],
    weights: NDArray[Any],
    classes: int,
    options: dict[str, Any],
) -> Callable[[NDArray[Any]], NDArray[Any]]:
    import numpy as np
    from sklearn.ensemble import HistGradientBoostingClassifier

    present, counts = np.unique(targets, return_counts=True)
    # Early stopping makes a stratified split, which takes two rows of each class.
    stops = "auto" if counts.min() > 1 else False
    model = HistGradientBoostingClassifier(early_stopping=stops, **options)
    model.fit(inputs, targets, sample_weight=weights)

    def logits(rows: NDArray[Any]) -> NDArray[Any]:
        probabilities = np.zeros((len(rows), classes))
        probabilities[:, present] = model.predict_proba(rows)[:, : len(present)]
        return np.asarray(np.log(probabilities.clip(1e-15)))

    return logits


@hookimpl
def pipeline_components() -> dict[str, type[Task]]:
    return {"classification": Classification}
