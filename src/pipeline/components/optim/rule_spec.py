"""The base class for an optimizer that is written as a pure function of one parameter."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.core.plugin.optimizer import OptimizerNeeds, OptimizerSpec

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


class UpdateRuleSpec(OptimizerSpec):
    """An optimizer given as one parameter's update. Groups, decay and checkpoints come with it."""

    decoupled_decay: ClassVar[bool] = False
    needs: ClassVar[OptimizerNeeds | None] = OptimizerNeeds()

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        # An inherited `build`, such as SGD's fused one, would ignore the subclass's new `update`.
        if "update" in vars(cls) and "build" not in vars(cls) and cls.builds_its_rule():
            cls.build = UpdateRuleSpec.build  # type: ignore[method-assign]

    @classmethod
    def builds_its_rule(cls) -> bool:
        """False if a subclass has a `build` of its own, which may do what the rule does not."""
        return "update" in vars(next(base for base in cls.__mro__ if "build" in vars(base)))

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
        from pipeline.components.optim.rule import RuleOptimizer

        return RuleOptimizer(params, self)
