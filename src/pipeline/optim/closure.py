"""Makes `optimizer.step(closure)` mean the same for every optimizer."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from pipeline.optim.penalty import Penalty

Closure = Callable[[], Any]


def takes_closure(optimizer: Optimizer) -> bool:
    return bool(inspect.signature(optimizer.step).parameters)


def is_schedule_free(optimizer: Optimizer) -> bool:
    return all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))


def adapt_step(
    optimizer: Optimizer, *, gradient_first: bool, penalty: Penalty | None, reads_loss: bool
) -> None:
    """Replaces `step` on the instance, so that the optimizer keeps its class and attributes."""
    own_step: Callable[..., Any] = optimizer.step
    passes_closure = takes_closure(optimizer)

    def step(self: Optimizer, closure: Closure | None = None) -> Any:
        def evaluate() -> Any:
            # Under loss scaling there is no closure, and the gradients are there already.
            with torch.enable_grad():
                loss = closure() if closure else None
            if penalty:
                penalty.add_to_gradients()
                if reads_loss and loss is not None:
                    return loss + penalty.value()
            return loss

        if not gradient_first:
            return own_step(evaluate)
        loss = evaluate()
        own_step(*[evaluate] * passes_closure)
        return loss

    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
    # A fused kernel would unscale the penalty along with the gradient.
    vars(optimizer).pop("_step_supports_amp_scaling", None)
