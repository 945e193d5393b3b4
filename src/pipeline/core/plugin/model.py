"""The contract of a model plugin."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from pipeline.core.plugin.data import Batch, ModelPreprocessing, NamedTensors, Schema
from pipeline.core.plugin.spec import InputPath, Spec

if TYPE_CHECKING:
    from torch import nn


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
    """Set it to get a table's large category columns as codes. By default they are embedded."""
    always_exports: ClassVar[bool] = False
    """Set it if the model exports with any options, to skip the trial export before training."""
    rebuilds_frozen: ClassVar[bool] = False
    """Set it if `build` always gives the same frozen weights, so checkpoints can omit them."""
    preprocessing_options: ClassVar[tuple[str, ...]] = ()
    """Trials share their loaded data unless one of these options differs."""

    loss: str | dict[str, Any] | None = None
    """A loss such as torch.nn.L1Loss, or {_target_: ...}. Null: cross-entropy or squared error."""
    init_from: InputPath | None = None
    """A run, one of its checkpoints, a safetensors file or a Lightning .ckpt to start from."""
    init_layers: list[str] | None = Field(None, min_length=1)
    """With init_from, load only these layers, such as [backbone]. * stands for any text."""
    new_head: bool = False
    """With init_from, reinitialise the output layer, for other labels or targets."""

    @model_serializer(mode="wrap")
    def _without_unset_layers(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # Plugins pass their dumped options to a class, which has no such argument.
        return {k: v for k, v in serialize(self).items() if v is not None or k != "init_layers"}

    def pinned(self) -> Self:
        """Returns the spec to record, with names that can move, such as a branch, made exact."""
        return self

    def preprocessing(self, form: str) -> ModelPreprocessing:
        """Returns the preprocessing for data of this form. A stored run keeps what it had."""
        return ModelPreprocessing()

    def frozen_features(self, model: nn.Module) -> Callable[[Any], NamedTensors] | None:
        """Returns the model's frozen first part, if it has one. That part is run once on each row,
        and the model then gets its outputs in place of the inputs."""
        return None

    def calibration(self, model: nn.Module) -> Callable[[Iterator[Batch]], None] | None:
        """Returns a function that initialises a new model from as many training batches as it
        reads. Their order is the same for every seed. It is not called on loaded weights."""
        return None

    @abstractmethod
    def build(self, context: ModelContext) -> nn.Module: ...
