"""Decides where torch's fused optimizer kernels are safe. Elsewhere some are silently wrong."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

Groups = list[dict[str, Any]]


def fused(params: Groups, devices: tuple[str, ...] = ("cpu", "cuda")) -> bool | None:
    """Returns True where a fused kernel is safe, or else None, which lets torch choose."""
    tensors = [param for group in params for param in group["params"]]
    fits = all(p.is_floating_point() and p.device.type in devices for p in tensors)
    is_sparse = any(group.get("sparse") for group in params)
    return True if fits and not is_sparse and not any(map(_has_gaps, tensors)) else None


def fused_if_whole(params: Groups, devices: tuple[str, ...] = ("cpu", "cuda")) -> bool | None:
    """Like `fused`, but None for FSDP's sharded parameters, which only Adam's kernel takes."""
    sharded = any(hasattr(param, "device_mesh") for group in params for param in group["params"])
    return None if sharded else fused(params, devices)


def unfuse_16_bit_sgd(optimizer: Optimizer) -> None:
    """Turns off fused SGD for 16-bit CPU tensors, most of whose values it fails to update."""
    import torch

    if isinstance(optimizer, torch.optim.SGD):
        _unfuse_16_bits(optimizer)
        # A checkpoint brings its own `fused`, which may be a GPU's.
        optimizer.register_load_state_dict_post_hook(_unfuse_16_bits)


def _unfuse_16_bits(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if any(param.is_cpu and param.dtype.itemsize == 2 for param in group["params"]):
            group["fused"] = None


def _has_gaps(param: Tensor) -> bool:
    """Returns whether the tensor skips memory, which a fused kernel would then overwrite."""
    import torch

    if torch.nn.parameter.is_lazy(param) or param.is_contiguous():
        return False
    return torch.empty_like(param, device="meta").stride() != param.stride()
