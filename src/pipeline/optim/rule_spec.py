"""The second way to write an optimizer: as a pure function."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from pipeline.plugin.optimizer import OptimizerSpec

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


class UpdateRuleSpec(OptimizerSpec):
    """An optimizer given as one parameter's update. Groups, decay and checkpoints come with it."""

    def init(self, param: Tensor) -> dict[str, Tensor]:
        """The parameter's state before its first update."""
        return {}

    @abstractmethod
    def update(
        self, param: Tensor, grad: Tensor, state: dict[str, Tensor], lr: Tensor, step: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the new parameter and state, and changes no argument.

        `lr` and `step` (from 1) are scalar tensors, so that the rule can be exported as a graph.
        Weight decay is already in `grad`, or in `param` if `decoupled_decay` is set.
        """

    def build(self, params: list[dict[str, Any]]) -> Optimizer:
        from pipeline.optim.rule import RuleOptimizer

        return RuleOptimizer(params, self)
