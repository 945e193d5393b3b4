from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pipeline import ModelContext, ModelSpec, hookimpl

if TYPE_CHECKING:  # Importing torch late keeps every command quick to start.
    from torch import nn


class MyModelModel(ModelSpec):
    """One normalised hidden layer."""

    width: int = 128
    """The size of the hidden layer."""

    def build(self, context: ModelContext) -> nn.Module:
        """A batch of inputs goes in; logits or scaled values come out."""
        from torch import nn

        return nn.Sequential(
            nn.Flatten(),
            nn.Linear(math.prod(context.input_shape), self.width),
            nn.LayerNorm(self.width),
            nn.GELU(),
            nn.Linear(self.width, context.outputs),
        )


@hookimpl
def pipeline_components() -> dict[str, type[ModelSpec]]:
    return {
        "my_model": MyModelModel,
    }
