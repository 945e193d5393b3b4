"""The built-in modifiers."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from pydantic import Field

from pipeline.components.optim.rule_spec import UpdateRuleSpec
from pipeline.core.config.validate import parse
from pipeline.core.errors import UserError
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.modifier import ModifierContext, ModifierSpec
from pipeline.core.plugin.optimizer import OptimizerSpec
from pipeline.core.plugin.registry import discover

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.core.plugin.config import Config

LEAST_KEPT_SHARE = 0.001


class Cautious(ModifierSpec):
    """Keeps only the parts of the step that go against the gradient, and scales them up."""

    def modify(
        self, step: Tensor, state: dict[str, Tensor], context: ModifierContext
    ) -> tuple[Tensor, dict[str, Tensor]]:
        kept = (step * context.grad.sign() < 0).to(step.dtype)
        return step * kept / kept.mean().clamp(min=LEAST_KEPT_SHARE), state


class Graft(ModifierSpec):
    """Keeps the direction of each layer's step, and takes its size from a second optimizer."""

    optimizer: str = "adam"
    """The optimizer that gives the size: adam, sgd, or any other update rule."""
    lr_scale: float = Field(1.0, gt=0)
    """Its learning rate is this times the run's, so it follows the schedule."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Its other settings, as in +modifier.graft.options.momentum=0."""

    def check(self, config: Config) -> None:
        _ = self._rule  # Building the rule checks its name and its options.

    @functools.cached_property
    def _rule(self) -> UpdateRuleSpec:
        key = f"modifier.{self.name}"
        optimizers = discover().components["optimizer"]
        rules = {n: c.spec for n, c in optimizers.items() if issubclass(c.spec, UpdateRuleSpec)}
        rules = {name: spec for name, spec in rules.items() if spec.builds_its_rule()}
        if self.optimizer not in rules:
            raise UserError(
                f"{key}.optimizer: '{self.optimizer}' is not an update rule. "
                f"Choose one of {', '.join(rules)}."
            )
        for name in self.options:
            if name in OptimizerSpec.model_fields:
                raise UserError(
                    f"{key}.options.{name}: the second optimizer has no decay or groups, and "
                    f"{key}.lr_scale sets its rate."
                )
        rule: UpdateRuleSpec = parse(rules[self.optimizer], self.options, f"{key}.options")
        return rule

    def init(self, param: Tensor) -> dict[str, Tensor]:
        return self._rule.init(param)

    def modify(
        self, step: Tensor, state: dict[str, Tensor], context: ModifierContext
    ) -> tuple[Tensor, dict[str, Tensor]]:
        import torch

        lr, count = torch.tensor([self.lr_scale * context.lr, context.count], dtype=torch.float64)
        moved, state = self._rule.update(context.param, context.grad, dict(state), lr, count)
        direction = step / step.norm().clamp(min=torch.finfo(step.dtype).tiny)
        return direction * (moved - context.param).norm(), state


class Lookahead(ModifierSpec):
    """Every few updates, pulls the weights back towards where they were at the last such time."""

    every_n_steps: int = Field(5, ge=1)
    """Updates between two pulls."""
    alpha: float = Field(0.5, gt=0, le=1)
    """The share of the way since the last pull that is kept."""

    def init(self, param: Tensor) -> dict[str, Tensor]:
        return {"slow": param}

    def modify(
        self, step: Tensor, state: dict[str, Tensor], context: ModifierContext
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if context.count % self.every_n_steps:
            return step, state
        slow = state["slow"].lerp(context.param + step, self.alpha)
        return slow - context.param, {"slow": slow}


@hookimpl
def pipeline_components() -> dict[str, type[ModifierSpec]]:
    return {"cautious": Cautious, "graft": Graft, "lookahead": Lookahead}
