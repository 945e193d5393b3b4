"""The contract of a model plugin."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pipeline.core.plugin.data import Batch, ModelPreprocessing, NamedTensors
from pipeline.core.plugin.spec import InputPath, Spec

if TYPE_CHECKING:
    from torch import nn

    from pipeline.core.plugin.data import Schema


@dataclass(frozen=True)
class ModelContext:
    input_shape: tuple[int, ...]
    """The shape of one input, without the batch dimension."""
    outputs: int
    schema: Schema
    weights_follow: bool = False
    """Stored weights will replace all of the model's, so `build` need not fetch any."""


class ModelSpec(Spec):
    """Builds the network: a batch of inputs in, logits or scaled values out."""

    kind: ClassVar[str] = "model"
    reads_category_codes: ClassVar[bool] = False
    """By default, a table's large category columns are embedded before they reach the model."""
    always_exports: ClassVar[bool] = False
    """Known to export with any of its options, so the exports are not tried before training."""
    rebuilds_frozen: ClassVar[bool] = False
    """`build` always gives frozen parameters the same values, so checkpoints leave them out."""
    preprocessing_options: ClassVar[tuple[str, ...]] = ()
    """Trials share their loaded data unless one of these options differs."""

    loss: str | dict[str, Any] | None = None
    """A loss such as torch.nn.L1Loss, or {_target_: ...}. Null: cross-entropy or squared error."""
    init_from: InputPath | None = None
    """A run folder, a safetensors file or a Lightning .ckpt to take the first weights from."""
    new_head: bool = False
    """With init_from: start the output layer afresh, for other labels or targets."""

    def pinned(self) -> Self:
        """With whatever may change meaning, such as a branch's name, replaced for the record."""
        return self

    def preprocessing(self, form: str) -> ModelPreprocessing:
        """Asked before a new run loads data of this form. A stored run keeps what it was given."""
        return ModelPreprocessing()

    def frozen_features(self, model: nn.Module) -> Callable[[Any], NamedTensors] | None:
        """The first part of the model, if it does not train. It is run once on each row, and the
        model is then given its outputs in place of the inputs."""
        return None

    def calibration(self, model: nn.Module) -> Callable[[Iterator[Batch]], None] | None:
        """Sets a new model's first values from training batches, of which it reads as many as it
        needs. They are shuffled alike for every seed. Weights from elsewhere are left alone."""
        return None

    @abstractmethod
    def build(self, context: ModelContext) -> nn.Module: ...
