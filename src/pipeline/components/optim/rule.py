"""Turns an update rule into a torch optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipeline.components.optim.update import penalty_gradient

if TYPE_CHECKING:
    from pipeline.components.optim.rule_spec import UpdateRuleSpec


def apply_rule(
    rule: UpdateRuleSpec,
    param: Tensor,
    grad: Tensor,
    state: dict[str, Tensor],
    lr: Tensor,
    step: Tensor,
    decay: float | Tensor,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Applies weight decay and then the rule. Runs, stacks and the exported step all use it."""
    decays = isinstance(decay, Tensor) or decay
    if decays and rule.decoupled_decay:
        param = param * (1 - lr * decay)
    elif decays:
        grad = grad + decay * penalty_gradient(param, rule.regularization)
    return rule.update(param, grad, dict(state), lr, step)


def initial_state(rule: UpdateRuleSpec, param: Tensor) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in rule.init(param.detach()).items()}


class RuleOptimizer(torch.optim.Optimizer):
    def __init__(self, params: list[dict[str, Any]], rule: UpdateRuleSpec) -> None:
        # The count lives in the groups, so that `state_dict` saves it.
        super().__init__(params, {"lr": rule.lr, "weight_decay": rule.weight_decay, "updates": 0})
        self.rule = rule

    @property
    def current_step(self) -> int:
        """Updates so far. The next one is given `current_step + 1`."""
        return int(self.param_groups[0]["updates"])

    @current_step.setter
    def current_step(self, step: int) -> None:
        for group in self.param_groups:
            group["updates"] = step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.current_step += 1
        # Double precision keeps 1 - 0.999**step accurate. As a scalar it changes no tensor's dtype.
        step = torch.tensor(self.current_step, dtype=torch.float64)
        for group in self.param_groups:
            lr = torch.as_tensor(group["lr"], dtype=torch.float64)
            for param in group["params"]:
                if param.grad is not None:
                    self._update(param, param.grad.to_dense(), lr, step, group["weight_decay"])
        return loss

    @torch.no_grad()
    def _update(self, param: Tensor, grad: Tensor, lr: Tensor, step: Tensor, decay: float) -> None:
        state = self.state.get(param) or initial_state(self.rule, param)
        moved, state = apply_rule(self.rule, param, grad, state, lr, step, decay)
        # A rule may keep the parameter or its gradient as state, and both are about to change.
        changing = {param.data_ptr(), grad.data_ptr()}
        self.state[param] = {
            name: value.clone() if value.data_ptr() in changing else value
            for name, value in state.items()
        }
        param.copy_(moved)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch casts all state to the parameter's type, which spoils counters and masks.
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, key in zip(group["params"], saved["params"], strict=True):
                for name, value in state_dict["state"].get(key, {}).items():
                    self.state[param][name] = value.to(param.device)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"rule": self.rule}
