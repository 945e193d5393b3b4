"""The contract of an optimizer plugin."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from pipeline.plugin.spec import Spec

if TYPE_CHECKING:
    import torch


class OptimizerSpec(Spec):
    """Builds a torch optimizer."""

    kind: ClassVar[str] = "optimizer"

    @abstractmethod
    def build(self, params: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """`params` is a list of parameter groups, as any torch optimizer takes them."""
