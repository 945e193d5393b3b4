"""What the ranks of one run say to each other. With one rank, all of it is free."""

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
        self._hosts = dist.new_group(backend="gloo") if on_gpus else None

    def highest(self, *flags: int) -> list[int]:
        if self.size == 1:
            return list(flags)
        together = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(together, dist.ReduceOp.MAX, group=self._hosts)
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
            dist.all_gather_object(values, value, group=self._hosts)
        return values

    def share_forward(self, model: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
        """Each rank computes a part of the batch, and all get every row's output exactly once."""
        if self.size == 1:
            return model
        for buffer in model.buffers():  # Batch norm statistics drift apart between updates.
            dist.broadcast(buffer, src=0)

        def forward(inputs: torch.Tensor) -> torch.Tensor:
            each = -(-len(inputs) // self.size)
            own = torch.arange(self.rank * each, (self.rank + 1) * each, device=inputs.device)
            outputs = model(inputs[own.clamp(max=len(inputs) - 1)]).contiguous()
            parts = [torch.empty_like(outputs) for _ in range(self.size)]
            dist.all_gather(parts, outputs)
            return torch.cat(parts)[: len(inputs)]

        return forward


def whole(value: Any) -> Any:
    """Nested state with each sharded tensor gathered. Every rank must call it."""
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return value.full_tensor() if hasattr(value, "full_tensor") else value
