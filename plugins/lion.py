"""Lion, from Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from pipeline import OptimizerSpec, UpdateRuleSpec, hookimpl

if TYPE_CHECKING:
    from torch import Tensor

Beta = Annotated[float, Field(ge=0, lt=1)]


class Lion(UpdateRuleSpec):
    """Moves every weight by the same amount, along the sign of its momentum."""

    decoupled_decay: ClassVar[bool] = True

    lr: float = 0.0003
    """The learning rate. Sign steps are large, so take a third to a tenth of AdamW's."""
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    """The momentum's share in the step's direction, and in the next momentum."""

    def init(self, param: Tensor) -> dict[str, Tensor]:
        return {"momentum": param.new_zeros(param.shape)}

    def update(
        self, param: Tensor, grad: Tensor, state: dict[str, Tensor], lr: Tensor, step: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        direction, momentum = (beta * state["momentum"] + (1 - beta) * grad for beta in self.betas)
        return param - lr * direction.sign(), {"momentum": momentum}


@hookimpl
def pipeline_components() -> dict[str, type[OptimizerSpec]]:
    return {"lion": Lion}
