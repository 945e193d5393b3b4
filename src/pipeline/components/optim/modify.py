"""Applies a run's modifiers to the step of any optimizer.

The optimizer steps as it always does. What it has added to each parameter, apart from decoupled
decay, is then passed through the modifiers, and their result takes its place.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.modifier import ModifierContext

Group = dict[str, Any]


def check_modifiers(config: Config) -> None:
    """Refuses modifiers wherever the run would go on without applying them."""
    if not config.modifier:
        return
    key = f"modifier.{next(iter(config.modifier))}"
    if not config.trainer.applies_modifiers:
        raise UserError(
            f"{key} does not apply: trainer={config.trainer.name} takes its own steps. "
            "Use trainer=lightning or trainer=stacked."
        )
    if config.optimizer.from_model:
        raise UserError(
            f"{key} does not apply to an optimizer that your module configures. Choose one in its "
            "place, such as optimizer=adamw, or optimizer=custom with your class."
        )
    if config.trainer.is_sharded():
        raise UserError(
            f"{key} reads whole parameters, which trainer.strategy=fsdp spreads over the ranks. "
            "Use trainer.strategy=ddp."
        )


def build_modifiers(config: Config, optimizer: Optimizer) -> Modifiers | None:
    return Modifiers(config, optimizer) if config.modifier else None


@dataclass
class _Start:
    """One parameter at the start of an update."""

    weights: Tensor
    context: ModifierContext


class Modifiers:
    """Call `before_step`, then `after_backward` after each backward pass, then `after_step`."""

    def __init__(self, config: Config, optimizer: Optimizer) -> None:
        self._specs, self._optimizer = config.modifier, optimizer
        self._is_decoupled = config.optimizer.stated_decoupled_decay
        self._counts: dict[Tensor, int] = {}
        self._states: dict[Tensor, dict[str, dict[str, Tensor]]] = {}
        """For each parameter, the state of each modifier."""
        self._early_weights: dict[Tensor, Tensor] = {}
        self._starts: dict[Tensor, _Start] | None = None
        for group in optimizer.param_groups:
            self._decays(group)  # This refuses an unknown kind of decay before any training.

    def before_step(self, moves_weights_first: bool) -> None:
        """Set `moves_weights_first` if the optimizer may move them before it asks for a gradient.

        Otherwise they are copied after the forward pass, which may itself constrain them.
        """
        self._starts = None
        self._early_weights = {p: _copy(p) for p in self._params() if moves_weights_first}

    def after_backward(self) -> None:
        """Notes the update's first gradients, since the optimizer may overwrite them."""
        if self._starts is not None:
            return
        self._starts = {}
        for group in self._optimizer.param_groups:
            lr = float(group.get("lr") or 0.0)
            coupled, decoupled = self._decays(group)
            for param in group["params"]:
                if param.grad is None:
                    continue
                weights = self._early_weights.pop(param) if self._early_weights else _copy(param)
                grad = _copy(param.grad)
                context = ModifierContext(
                    param=weights * (1 - lr * decoupled) if decoupled else weights,
                    grad=grad.add_(weights, alpha=coupled) if coupled else grad,
                    lr=lr,
                    count=self._counts.get(param, 0) + 1,
                )
                self._starts[param] = _Start(weights, context)

    @torch.no_grad()
    def after_step(self) -> None:
        starts, self._starts, self._early_weights = self._starts or {}, None, {}
        for param, start in starts.items():
            if param not in self._states:
                specs = self._specs.items()
                self._states[param] = {name: spec.init(start.weights) for name, spec in specs}
            states, context = self._states[param], start.context
            step = param - context.param
            for name, spec in self._specs.items():
                step, states[name] = spec.modify(step, dict(states[name]), context)
            param.copy_(context.param + step)
            self._counts[param] = context.count

    def state_dict(self) -> dict[int, Any]:
        return {
            index: {"count": self._counts[param], "states": dict(self._states[param])}
            for index, param in enumerate(self._params())
            if param in self._counts
        }

    def load_state_dict(self, saved: dict[int, Any]) -> None:
        params = self._params()
        for index, entry in saved.items():
            param = params[index]
            self._counts[param] = entry["count"]
            self._states[param] = {
                name: {key: value.to(param.device) for key, value in state.items()}
                for name, state in entry["states"].items()
            }

    def _params(self) -> list[Tensor]:
        return [param for group in self._optimizer.param_groups for param in group["params"]]

    def _decays(self, group: Group) -> tuple[float, float]:
        """Returns the decay that the optimizer adds to the gradient, and the decoupled decay."""
        decay = float(group.get("weight_decay") or 0.0)
        if not decay:
            return 0.0, 0.0
        declared = group.get("is_decay_decoupled", self._is_decoupled)
        is_decoupled = group.get("decoupled_weight_decay", declared)  # torch's Adam has this key.
        if is_decoupled is None:
            raise UserError(
                "A modifier must leave decoupled weight decay as it is, and this optimizer does "
                "not say which kind it applies. Add +optimizer.needs.decoupled_decay=true if it "
                "multiplies the weights by 1 - lr * weight_decay, or false if it adds the decay to "
                "the gradient; in a plugin, set `decoupled_decay` in its class. Or set "
                "optimizer.weight_decay=0."
            )
        return (0.0, decay) if is_decoupled else (decay, 0.0)


def _copy(tensor: Tensor) -> Tensor:
    """Returns a dense copy of at least 32 bits, since 16 would lose most of a small step."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to_dense().to(dtype, copy=True)
