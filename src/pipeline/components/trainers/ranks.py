"""Communication between the ranks of a run. With one rank, every call returns at once."""

import copy
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Value = TypeVar("Value")


class Ranks:
    def __init__(self, distributed: bool = False) -> None:
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
        # Decisions travel between CPUs, so that no step waits for a GPU.
        on_gpus = distributed and dist.get_backend() != "gloo"
        self._cpu_group = dist.new_group(backend="gloo") if on_gpus else None

    def highest(self, *flags: int) -> list[int]:
        if self.size == 1:
            return list(flags)
        together = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(together, dist.ReduceOp.MAX, group=self._cpu_group)
        return together.tolist()

    def mean(self, value: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return value
        total = value / self.size
        dist.all_reduce(total)
        return total

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._cpu_group)
        return values

    def share_forward(self, model: torch.nn.Module) -> Callable[[Any], torch.Tensor]:
        """Returns a forward pass that splits a batch among the ranks and gathers the outputs."""
        if self.size == 1:
            return model
        for buffer in model.buffers():  # Batch norm statistics drift apart between updates.
            dist.broadcast(buffer, src=0)

        def forward(inputs: Any) -> torch.Tensor:
            rows = len(next(iter(inputs.values())) if isinstance(inputs, dict) else inputs)
            each = math.ceil(rows / self.size)
            own = torch.arange(self.rank * each, (self.rank + 1) * each).clamp(max=rows - 1)
            outputs = model(map_tensors(lambda tensor: tensor[own], inputs)).contiguous()
            parts = [torch.empty_like(outputs) for _ in range(self.size)]
            dist.all_gather(parts, outputs)
            return torch.cat(parts)[:rows]

        return forward


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        changed = copy.copy(value)  # A state dict has attributes too.
        for key, item in value.items():
            changed[key] = map_tensors(change, item)
        return changed
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):  # A named tuple.
        return value._make(map_tensors(change, item) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def whole(state: Any) -> Any:
    """Returns `state` with each sharded tensor gathered on the CPU. Every rank must call it.

    Only the first rank writes files, so the others get empty tensors in place of the gathered ones.
    """

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        if not hasattr(tensor, "full_tensor"):
            return tensor
        gathered: torch.Tensor = tensor.full_tensor()
        return gathered.cpu() if dist.get_rank() == 0 else torch.empty(0, dtype=tensor.dtype)

    return map_tensors(gather, state)
