"""Sophia-G, from Liu et al., "Sophia: A Scalable Stochastic Second-order Optimizer for Language
Model Pre-training" (2023): algorithm 3, with the Gauss-Newton-Bartlett estimator of algorithm 2."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field

from pipeline import OptimizerContext, OptimizerNeeds, OptimizerSpec, UserError, hookimpl

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

Beta = Annotated[float, Field(ge=0, lt=1)]
TASKS = ("classification", "next_token", "multilabel", "regression")


class Sophia(OptimizerSpec):
    """Divides the momentum by an estimate of the curvature, and clips each value's step."""

    decoupled_decay: ClassVar[bool] = True
    needs: ClassVar[OptimizerNeeds | None] = OptimizerNeeds()

    lr: float = 0.0003
    """The learning rate, which is also the longest step that any value takes."""
    weight_decay: float = 0.1
    """Each update shrinks the weights by lr times this."""
    betas: tuple[Beta, Beta] = (0.96, 0.99)
    """How slowly the averages of the gradient and of the curvature forget."""
    gamma: float = Field(0.05, gt=0)
    """Multiplies the curvature. The higher it is, the fewer steps are clipped."""
    interval: int = Field(10, ge=1)
    """The curvature is estimated again after this many updates, with one more pass."""
    eps: float = Field(1e-12, gt=0)
    """The least divisor."""

    def search_space(self) -> dict[str, str]:
        return super().search_space() | {"gamma": "tag(log, interval(0.005, 0.5))"}

    def build(  # type: ignore[override]
        self, params: list[dict[str, Any]], context: OptimizerContext
    ) -> Optimizer:
        import torch

        if context.task not in TASKS:
            raise UserError(
                f"optimizer=sophia samples labels, for these tasks: {', '.join(TASKS)}."
            )

        class ClippedNewton(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self, closure: Callable[[], Any] | None = None) -> Any:
                loss = torch.enable_grad()(closure)() if closure else None
                for group in self.param_groups:
                    for param in group["params"]:
                        if param.grad is not None:
                            _move(param, param.grad, self.state[param], group)
                return loss

        return ClippedNewton(params, self.model_dump(include={"betas", "gamma", "eps"}))

    def after_update(self, optimizer: Optimizer, context: OptimizerContext) -> None:
        if context.step % self.interval:
            return
        assert context.batch is not None
        loss, count = _loss_on_sampled_labels(context.model(context.batch.inputs), context.task)
        optimizer.zero_grad()
        loss.backward()
        for group in optimizer.param_groups:
            for param in group["params"]:
                if param.grad is not None and optimizer.state[param]:
                    estimate = count * param.grad.square()
                    optimizer.state[param]["curvature"].lerp_(estimate, 1 - group["betas"][1])


def _move(param: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    if not state:
        state.update({name: param.new_zeros(param.shape) for name in ("momentum", "curvature")})
    state["momentum"].lerp_(grad, 1 - group["betas"][0])
    divisor = (group["gamma"] * state["curvature"]).clamp(min=group["eps"])
    param.mul_(1 - group["lr"] * group["weight_decay"])
    param.sub_((state["momentum"] / divisor).clamp(-1, 1), alpha=group["lr"])


def _loss_on_sampled_labels(outputs: Tensor, task: str | None) -> tuple[Tensor, int]:
    """Returns the mean loss on labels drawn from the model's own predictions, and their number."""
    import torch
    from torch.nn import functional

    if task == "regression":
        # The squared error is the negative log likelihood of a normal with variance 1/2.
        labels = outputs.detach() + torch.randn_like(outputs) * 0.5**0.5
        return functional.mse_loss(outputs, labels), labels.numel()
    # A diverged run must reach the check of its loss, and sampling would raise on NaN.
    finite = outputs.detach().float().nan_to_num(0, 0, 0)
    if task == "multilabel":
        labels = torch.bernoulli(finite.sigmoid()).to(outputs.dtype)
        return functional.binary_cross_entropy_with_logits(outputs, labels), labels.numel()
    labels = torch.multinomial(finite.flatten(0, -2).softmax(-1), 1).squeeze(1)
    return functional.cross_entropy(outputs.flatten(0, -2), labels), labels.numel()


@hookimpl
def pipeline_components() -> dict[str, type[OptimizerSpec]]:
    return {"sophia": Sophia}
