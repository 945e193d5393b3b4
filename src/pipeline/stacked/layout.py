"""Where each of a model's trained parameters lies in one flat row."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

# In floats. Every parameter starts on a 64-byte line, so that kernels treat each row alike.
ALIGNMENT = 16
Tensors = dict[str, Tensor]


class Layout:
    def __init__(self, params: Mapping[str, Tensor]) -> None:
        self.shapes = {name: param.shape for name, param in params.items()}
        self.spans: dict[str, slice] = {}
        """With the padding after each parameter."""
        self.size = 0
        for name, shape in self.shapes.items():
            start = self.size
            self.size += math.ceil(shape.numel() / ALIGNMENT) * ALIGNMENT
            self.spans[name] = slice(start, self.size)

    def views(self, flat: Tensor) -> Tensors:
        """[..., size] as a [..., *shape] view for each parameter."""
        return {
            name: flat[..., self.spans[name]][..., : shape.numel()].view((*flat.shape[:-1], *shape))
            for name, shape in self.shapes.items()
        }

    @torch.no_grad()
    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        flat = next(iter(tensors.values())).new_zeros(self.size)
        for name, view in self.views(flat).items():
            view.copy_(tensors[name])
        return flat


def alias(view: Tensor) -> Tensor:
    """The same memory under a storage of its own. `torch.save` of a view writes the whole stack."""
    return from_dlpack(view)
