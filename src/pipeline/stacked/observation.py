"""Watches a forward pass for what a stack cannot keep apart for each trial."""

import pickle
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipeline.compat.torch import tree_leaves
from pipeline.stacked.gradients import dropout_arguments

_SLOWER_BATCHED = ("conv", "attention")


def python_state(model: nn.Module) -> list[object]:
    """What a forward pass may change that a stack would not keep apart for each trial."""
    state: list[object] = [random.getstate(), pickle.dumps(np.random.get_state())]
    state += map(id, model.buffers())
    for layer in model.modules():
        for name, value in vars(layer).items():
            if isinstance(value, Tensor):
                state.append((name, id(value), value.detach().sum().item()))
            elif isinstance(value, torch.Generator):
                state.append((name, value.get_state().tolist()))
            elif isinstance(value, np.random.Generator):
                state.append((name, value.bit_generator.state))
            elif isinstance(value, int | float | str):
                state.append((name, value))
            else:
                state.append((name, len(value) if isinstance(value, list | dict) else id(value)))
    return state


class Calls(TorchFunctionMode):
    """Records what a forward pass calls."""

    def __init__(self) -> None:
        super().__init__()
        self.dropout_rates: list[float] = []
        self.multiplications = 0
        self.is_slower_batched = False
        self.hooks_a_gradient = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if func is functional.dropout:
            self.dropout_rates.append(dropout_arguments(*args, **(kwargs or {}))[1])
        elif name in ("linear", "matmul", "mm", "bmm") and args:
            self.multiplications += result.numel() * args[0].shape[-1]
        self.hooks_a_gradient |= name == "register_hook"
        self.is_slower_batched |= any(word in name for word in _SLOWER_BATCHED)
        return result


class Uses(TorchFunctionMode):
    """Records whether anything is computed from these very tensors."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.watched, self.found = set(map(id, tensors)), False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(value, Tensor) for value in tree_leaves(result)):
            self.found |= not self.watched.isdisjoint(map(id, tree_leaves((args, kwargs))))
        return result
