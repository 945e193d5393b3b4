"""Every private name of torch that this package uses."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves as tree_leaves

BatchNorm: type[nn.Module] = _BatchNorm
Convolution: type[nn.Module] = _ConvNd


def allow_scheduler_step(optimizer: Optimizer) -> None:
    """Stops torch's warning about a scheduler that steps before its optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def decompositions(operators: Sequence[str]) -> dict[Any, Callable[..., Any]]:
    """Returns a table for `ExportedProgram.run_decompositions` that expands these operators."""
    from torch._decomp import get_decompositions

    return get_decompositions([getattr(torch.ops.aten, name) for name in operators])


@functools.cache
def onnx_operators(opset: int) -> Any:
    """Returns the ONNX converter's table of operators, which takes about a second to build."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return ONNXRegistry.from_torchlib(opset)


def export_onnx(program: Any, opset: int, **names: Any) -> Any:
    """Does what `torch.onnx.export` does, without building the table of operators each time."""
    from torch.onnx._internal.exporter._core import export

    options = {"opset_version": opset, "optimize": False, "verbose": False, **names}
    # In earlier versions of torch, only the public function sets the opset.
    if not options.keys() <= inspect.signature(export).parameters.keys():
        return torch.onnx.export(program, dynamo=True, **options)
    return export(program, registry=onnx_operators(opset), **options)


def fused_adam(
    rows: Sequence[Sequence[torch.Tensor]],
    step: torch.Tensor,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
    decoupled: bool,
) -> None:
    """Runs Adam's kernel in place on rows of a parameter, its gradient and its two averages.

    The public `torch.optim.adam.adam` adds more time than a small network's whole update takes.
    """
    params, grads, means, squares = zip(*rows, strict=True)
    kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
    kernel(
        *(params, grads, means, squares, [], [step] * len(rows)),
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )


def log_softmax_backward(grad: torch.Tensor, outputs: torch.Tensor, dim: int) -> torch.Tensor:
    return torch._log_softmax_backward_data(grad, outputs, dim, outputs.dtype)


def hook_count(model: nn.Module) -> int:
    """Counts the forward and backward hooks on the model's layers and parameters."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    on_layers = sum(len(getattr(layer, kind)) for layer in model.modules() for kind in kinds)
    return on_layers + sum(len(param._backward_hooks or ()) for param in model.parameters())


def has_gradient_hooks(model: nn.Module) -> bool:
    on_layers = (layer._backward_hooks or layer._backward_pre_hooks for layer in model.modules())
    on_params = (p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())
    return any(on_layers) or any(on_params)


def write_counts(model: nn.Module) -> list[int]:
    """Returns how often each parameter has been changed in place."""
    return [param._version for param in model.parameters()]
