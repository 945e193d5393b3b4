"""Every private name of torch that this package uses."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.optim import Optimizer

BatchNorm: type[nn.Module] = _BatchNorm
Convolution: type[nn.Module] = _ConvNd


def allow_scheduler_step(optimizer: Optimizer) -> None:
    """Stops torch's warning about a scheduler that steps before its optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def decompositions(operators: Sequence[str]) -> dict[Any, Callable[..., Any]]:
    """A table for `ExportedProgram.run_decompositions` that expands these aten operators."""
    import torch
    from torch._decomp import get_decompositions

    return get_decompositions([getattr(torch.ops.aten, name) for name in operators])
