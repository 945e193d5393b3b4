"""The contract of a model plugin."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.plugin.spec import InputPath, Spec

if TYPE_CHECKING:
    from torch import nn

    from pipeline.plugin.schema import Schema


@dataclass(frozen=True)
class ModelContext:
    input_shape: tuple[int, ...]
    """The shape of one input, without the batch dimension."""
    outputs: int
    schema: Schema


class ModelSpec(Spec):
    """Builds the network: a batch of inputs in, logits or scaled values out."""

    kind: ClassVar[str] = "model"
    reads_category_codes: ClassVar[bool] = False
    """By default, a table's large category columns are embedded before they reach the model."""

    loss: str | dict[str, Any] | None = None
    """A loss such as torch.nn.L1Loss, or {_target_: ...}. Null: cross-entropy or squared error."""
    init_from: InputPath | None = None
    """A run folder or a safetensors file to take the first weights from."""
    new_head: bool = False
    """With init_from: start the output layer afresh, for other labels or targets."""

    @abstractmethod
    def build(self, context: ModelContext) -> nn.Module: ...
