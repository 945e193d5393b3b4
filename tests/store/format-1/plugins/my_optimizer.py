from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline import OptimizerSpec, UpdateRuleSpec, hookimpl

if TYPE_CHECKING:  # Importing torch late keeps every command quick to start.
    from torch import Tensor


class MyOptimizerOptimizer(UpdateRuleSpec):
    """Divides each gradient by a running average of its size."""

    lr: float = 0.001
    """The learning rate. `pipeline compare` searches around it."""
    beta: float = 0.99
    """How slowly the average forgets."""

    def init(self, param: Tensor) -> dict[str, Tensor]:
        return {"square": param.new_zeros(param.shape)}

    def update(
        self,
        param: Tensor,
        grad: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        step: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns new tensors, and changes no argument. `step` counts from 1."""
        square = self.beta * state["square"] + (1 - self.beta) * grad * grad
        size = (square / (1 - self.beta**step)).sqrt() + 1e-8
        return param - lr * grad / size, {"square": square}


@hookimpl
def pipeline_components() -> dict[str, type[OptimizerSpec]]:
    return {
        "my_optimizer": MyOptimizerOptimizer,
    }
