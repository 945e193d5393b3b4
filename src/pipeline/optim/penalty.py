"""L1 and L2 regularization, for optimizers that do not apply it themselves."""

from dataclasses import dataclass

import torch
from torch import Tensor


def penalty_gradient(param: Tensor, kind: str) -> Tensor:
    if kind == "l2":
        return param
    return param.sign() if kind == "l1" else param.sign() + param


@dataclass(frozen=True)
class Penalty:
    kind: str
    strengths: dict[Tensor, float]

    @torch.no_grad()
    def add_to_gradients(self) -> None:
        for param, strength in self.strengths.items():
            if param.grad is not None:
                param.grad.add_(penalty_gradient(param, self.kind), alpha=strength)

    @torch.no_grad()
    def value(self) -> Tensor | float:
        """The term of the loss that has those gradients. A line search needs the two to agree."""
        total: Tensor | float = 0.0
        for param, strength in self.strengths.items():
            if param.grad is not None:
                l1 = param.abs().sum() if "l1" in self.kind else 0.0
                l2 = param.square().sum() / 2 if "l2" in self.kind else 0.0
                total = total + strength * (l1 + l2)
        return total
