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


def precise(values: Tensor) -> Tensor:
    """Single precision would lose a target's spread beside a large mean. MPS has no other."""
    return values.float() if values.device.type == "mps" else values.double()


class Task(ABC):
    """Registered by `pipeline_components`, and named by `Schema.task` and `data.task`."""

    kind: ClassVar[str] = "task"
    output_meaning: ClassVar[str] = "one value per target"
    """For the message about a model whose outputs have another shape."""
    has_classes: ClassVar[bool] = False
    """Each row has one class, so splits are stratified and `data.class_weights` applies."""
    predicts_amounts: ClassVar[bool] = False
    """Its metrics are torchmetrics' regression ones, and not its classification ones."""
    plot: ClassVar[Literal["confusion_matrix", "residuals"] | None] = None

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    # Targets

    @classmethod
    def claim(cls, values: NDArray[Any]) -> int:
        """Without `data.task`, the task with the highest claim on these targets is chosen."""
        return 0

    @classmethod
    @abstractmethod
    def fit(cls, values: NDArray[Any]) -> dict[str, Any]:
        """From raw targets, [rows] or [rows, columns]: the Schema's `outputs` and, as needed, its
        `labels`, `target_mean` and `target_scale`. Raises UserError if they do not suit."""

    @abstractmethod
    def encode(self, values: NDArray[Any], source: str) -> NDArray[Any]:
        """Raw targets as a batch holds them. `source` names the rows in a message."""

    @abstractmethod
    def example_targets(self, rows: int) -> Tensor:
        """Made-up targets as a batch holds them, to try metrics and exports with."""

    def scale(self, values: Tensor) -> Tensor:
        """From the target's own units to those that the model learns in."""
        return values

    def unscale(self, values: Tensor) -> Tensor:
        return values

    # Loss

    @abstractmethod
    def default_loss(self) -> Criterion:
        """A function of outputs and targets that takes `reduction`, as torch's losses do."""

    def loss_inputs(
        self, criterion: Criterion, outputs: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What this criterion is called with. Raises UserError if it does not fit the task."""
        return outputs, targets

    def output_shape(self, targets: Tensor) -> tuple[int, ...]:
        return len(targets), self.schema.outputs

    def widen(self, column: Tensor) -> Tensor:
        """The outputs meant by a user's model that gives one number a row, as [rows, 1]."""
        return column

    # Metrics

    @property
    def directions(self) -> Mapping[str, Direction]:
        """The metrics that `scores` gives, and the way each improves."""
        return {}

    @property
    def default_metrics(self) -> list[str]:
        """These may also be names from torchmetrics."""
        return list(self.directions)

    def terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """[rows, terms], whose weighted means over all rows go to `scores`."""
        return outputs.new_zeros(len(targets), 0)

    def scores(self, means: Tensor) -> dict[str, float]:
        return {}

    @abstractmethod
    def metric_inputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The predictions and targets that a torchmetrics object is updated with."""

    def metric_arguments(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Such as `task` and `num_classes`, for each torchmetrics class that takes them.
        `options` are those that the user gave."""
        return {}

    # Baselines

    def constant_outputs(self, targets: Tensor, weights: Tensor) -> Tensor | None:
        """The best outputs [outputs] for a model that sees no input. None: there is no baseline."""
        return None

    def fit_boosting(
        self, inputs: NDArray[Any], targets: NDArray[Any], weights: NDArray[Any], **options: Any
    ) -> Callable[[NDArray[Any]], NDArray[Any]]:
        """Fits scikit-learn's gradient boosting, and returns a function of inputs that gives
        outputs as a model would. A task that leaves this out refuses `baseline=boosting`."""
        raise NotImplementedError

    # Answers

    def fits(self, outputs: Tensor) -> bool:
        """Whether `answer` can read these. A user's LightningModule may give anything."""
        return (outputs.shape[1:] or (1,)) == (self.schema.outputs,)

    @abstractmethod
    def answer(self, outputs: Tensor) -> dict[str, Tensor]:
        """`prediction` and, for a choice, `probabilities` and `logits`. Exports trace this."""

    @property
    def text_labels(self) -> tuple[str, ...]:
        """No tensor holds text, so `prediction` may be an index into these."""
        return ()

    @property
    def answer_columns(self) -> dict[str, list[str]]:
        """The names of the columns that each answer fills in a table of predictions."""
        return {}

    def margin(self, logits: Tensor) -> Tensor:
        """How far the logits are from giving another `prediction`, in the prediction's shape."""
        best = logits.topk(2).values
        return best[..., 0] - best[..., 1]

    def row_answers(self, answers: dict[str, Tensor], lengths: Tensor | None) -> dict[str, Tensor]:
        """What `predict` shows of the answers. `lengths` says where each row's padding begins."""
        return answers
