"""SAM, from Foret et al., "Sharpness-Aware Minimization for Efficiently Improving
Generalization" (2021)."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from pipeline import OptimizerNeeds, OptimizerSpec, hookimpl

if TYPE_CHECKING:
    from torch.optim import Optimizer


class SAM(OptimizerSpec):
    """SGD with the gradient of the worst weights nearby. Two passes for each update."""

    decoupled_decay: ClassVar[bool] = False
    needs: ClassVar[OptimizerNeeds | None] = OptimizerNeeds(repeats_closure=True)
    ignores_budget: ClassVar[bool] = True

    lr: float = 0.03
    """The learning rate."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """How much of the last step carries over."""
    rho: float = Field(0.05, gt=0)
    """How far uphill the second gradient is taken."""

    def search_space(self) -> dict[str, str]:
        return super().search_space() | {"rho": "tag(log, interval(0.01, 0.5))"}

    def build(self, params: list[dict[str, Any]]) -> Optimizer:
        import torch

        rho = self.rho

        class SharpnessAware(torch.optim.SGD):
            @torch.no_grad()
            def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
                closure = torch.enable_grad()(closure)
                loss = closure()
                everything = (param for group in self.param_groups for param in group["params"])
                weights = {param: param.clone() for param in everything if param.grad is not None}
                norm = torch.nn.utils.get_total_norm([param.grad for param in weights])
                for param in weights:
                    param += param.grad * (rho / (norm + 1e-12))
                self.zero_grad()
                closure()
                for param, before in weights.items():
                    param.copy_(before)
                super().step()
                return loss

        return SharpnessAware(params, self.lr, self.momentum, weight_decay=self.weight_decay)


@hookimpl
def pipeline_components() -> dict[str, type[OptimizerSpec]]:
    return {"sam": SAM}
