"""The contract of a task: what the targets are, and how outputs are scored and answered."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from pipeline.core.plugin.data import Schema

Direction = Literal["min", "max"]
Criterion = Callable[..., "Tensor"]


def to_double(values: Tensor) -> Tensor:
    """Converts to float64, which keeps a small spread beside a large mean. MPS has only float32."""
    return values.float() if values.device.type == "mps" else values.double()


class Task(ABC):
    """Defines the targets, the loss, the metrics and the predictions. `Schema.task` names it."""

    kind: ClassVar[str] = "task"
    output_meaning: ClassVar[str] = "one value per target"
    """Describes the outputs, in the message about a model whose outputs have the wrong shape."""
    has_classes: ClassVar[bool] = False
    """Set it if each row has one class. Splits are then stratified, and class weights apply."""
    predicts_amounts: ClassVar[bool] = False
    """Set it to use torchmetrics' regression metrics, and not its classification metrics."""
    plot: ClassVar[Literal["confusion_matrix", "residuals"] | None] = None

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    # Targets

    @classmethod
    def claim(cls, values: NDArray[Any]) -> int:
        """Returns how well the task suits these targets. Without `data.task`, the highest wins."""
        return 0

    @classmethod
    @abstractmethod
    def fit(cls, values: NDArray[Any]) -> dict[str, Any]:
        """Returns the Schema's `outputs` and, as needed, `labels`, `target_mean` and
        `target_scale`.

        `values` are the raw targets, [rows] or [rows, columns]. Raise UserError if they do not
        suit.
        """

    @abstractmethod
    def encode(self, values: NDArray[Any], source: str) -> NDArray[Any]:
        """Returns raw targets as a batch holds them. `source` names the rows in error messages."""

    @abstractmethod
    def example_targets(self, rows: int) -> Tensor:
        """Returns made-up targets as a batch holds them, for trying metrics and exports."""

    def scale(self, values: Tensor) -> Tensor:
        """Converts values from the target's own units to those that the model learns in."""
        return values

    def unscale(self, values: Tensor) -> Tensor:
        return values

    # Loss

    @abstractmethod
    def default_loss(self) -> Criterion:
        """Returns a function of outputs and targets that takes `reduction`, like torch's losses."""

    def loss_inputs(
        self, criterion: Criterion, outputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the criterion's two arguments. Raises UserError if it does not fit the task."""
        return outputs, targets

    def output_shape(self, targets: Tensor) -> tuple[int, ...]:
        return len(targets), self.schema.outputs

    def widen(self, column: Tensor) -> Tensor:
        """Turns one number for each row, [rows, 1], from a user's model into the task's outputs."""
        return column

    # Metrics

    @property
    def directions(self) -> Mapping[str, Direction]:
        """The metrics that `scores` gives, and the way each improves."""
        return {}

    @property
    def default_metrics(self) -> list[str]:
        """The metrics to score by default. They may include names from torchmetrics."""
        return list(self.directions)

    def terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns a [rows, terms] tensor, whose weighted means over all rows go to `scores`."""
        return outputs.new_zeros(len(targets), 0)

    def scores(self, means: Tensor) -> dict[str, float]:
        return {}

    @abstractmethod
    def metric_inputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the predictions and targets with which a torchmetrics object is updated."""

    def metric_arguments(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns arguments such as `num_classes`, for each torchmetrics class that takes them.
        `options` are the arguments that the user gave."""
        return {}

    # Baselines

    def constant_outputs(self, targets: Tensor, weights: Tensor) -> Tensor | None:
        """Returns the best outputs for a model that ignores its input, or None for no baseline."""
        return None

    def fit_boosting(
        self, inputs: NDArray[Any], targets: NDArray[Any], weights: NDArray[Any], **options: Any
    ) -> Callable[[NDArray[Any]], NDArray[Any]]:
        """Fits scikit-learn's gradient boosting, and returns a function of inputs that gives
        outputs as a model would. A task that leaves this out refuses `baseline=boosting`."""
        raise NotImplementedError

    # Answers

    def fits(self, outputs: Tensor) -> bool:
        """Returns whether `answer` can read these outputs. A LightningModule may give any shape."""
        return (outputs.shape[1:] or (1,)) == (self.schema.outputs,)

    @abstractmethod
    def answer(self, outputs: Tensor) -> dict[str, Tensor]:
        """Returns `prediction` and, for classes, `probabilities` and `logits`. Exports trace it."""

    @property
    def text_labels(self) -> tuple[str, ...]:
        """The labels that `prediction` is an index into, since a tensor cannot hold text."""
        return ()

    @property
    def answer_columns(self) -> dict[str, list[str]]:
        """The names of the columns that each answer fills in a table of predictions."""
        return {}

    def margin(self, logits: Tensor) -> Tensor:
        """Returns how far the logits are from giving another `prediction`, in its shape."""
        best = logits.topk(2).values
        return best[..., 0] - best[..., 1]

    def row_answers(self, answers: dict[str, Tensor], lengths: Tensor | None) -> dict[str, Tensor]:
        """Returns the answers that `predict` shows. `lengths` says where the padding begins."""
        return answers
