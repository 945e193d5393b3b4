"""The built-in optimizers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from pipeline.optim.custom import CustomOptimizer
from pipeline.optim.from_model import FromModel, LightningCLIOptimizer
from pipeline.optim.fused import Groups, fused, fused_if_whole
from pipeline.optim.rule_spec import UpdateRuleSpec
from pipeline.plugin.hooks import hookimpl
from pipeline.plugin.optimizer import OptimizerNeeds, OptimizerSpec

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

Beta = Annotated[float, Field(ge=0, lt=1)]


class SGD(UpdateRuleSpec):
    """Stochastic gradient descent with momentum."""

    needs: ClassVar[OptimizerNeeds | None] = OptimizerNeeds()

    lr: float = Field(0.03, ge=0)
    """The learning rate."""
    momentum: Beta = 0.9
    """How much of the last step carries over. 0 is plain gradient descent."""
    nesterov: bool = False
    """Look ahead along the momentum."""

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        return self

    def init(self, param: Tensor) -> dict[str, Tensor]:
        return {"momentum_buffer": param.new_zeros(param.shape)} if self.momentum else {}

    def update(
        self, param: Tensor, grad: Tensor, state: dict[str, Tensor], lr: Tensor, step: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if not self.momentum:
            return param - lr * grad, {}
        velocity = self.momentum * state["momentum_buffer"] + grad
        direction = grad + self.momentum * velocity if self.nesterov else velocity
        return param - lr * direction, {"momentum_buffer": velocity}

    def build(self, params: Groups) -> Optimizer:
        import torch

        settings = self.model_dump(include={"lr", "weight_decay", "momentum", "nesterov"})
        optimizer = torch.optim.SGD(params, **settings, fused=fused_if_whole(params))
        if self.momentum:
            # The fused kernel makes its buffers in the first step only: none for a parameter that
            # had no gradient then, and unset memory if loss scaling skipped that step.
            for group in optimizer.param_groups:
                for param in group["params"]:
                    optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)
        return optimizer


class Adam(UpdateRuleSpec):
    """Scales each step by running averages of the gradient and its square."""

    needs: ClassVar[OptimizerNeeds | None] = OptimizerNeeds()

    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """How slowly the two averages forget."""
    eps: float = Field(1e-8, gt=0)
    """Added to the denominator."""

    def init(self, param: Tensor) -> dict[str, Tensor]:
        return {name: param.new_zeros(param.shape) for name in ("exp_avg", "exp_avg_sq")}

    def update(
        self, param: Tensor, grad: Tensor, state: dict[str, Tensor], lr: Tensor, step: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        beta1, beta2 = self.betas
        mean = beta1 * state["exp_avg"] + (1 - beta1) * grad
        square = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
        size = square.sqrt() / (1 - beta2**step).sqrt() + self.eps
        return param - lr / (1 - beta1**step) * mean / size, {"exp_avg": mean, "exp_avg_sq": square}

    def build(self, params: Groups) -> Optimizer:
        import torch

        adam = torch.optim.AdamW if self.decoupled_decay else torch.optim.Adam
        return adam(params, self.lr, self.betas, self.eps, self.weight_decay, fused=fused(params))


class AdamW(Adam):
    """Adam with decoupled weight decay."""

    decoupled_decay: ClassVar[bool] = True

    weight_decay: float = Field(0.01, ge=0)
    """Each update shrinks the weights by lr times this."""


class Adagrad(OptimizerSpec):
    """Divides each gradient by the root of the sum of its squares so far."""

    needs: ClassVar[OptimizerNeeds | None] = OptimizerNeeds()

    lr: float = Field(0.01, ge=0)
    """The learning rate."""
    lr_decay: float = Field(0.0, ge=0)
    """The rate is divided by 1 + lr_decay times the updates so far."""
    initial_accumulator_value: float = Field(0.0, ge=0)
    """Where the sums start."""
    eps: float = Field(1e-10, gt=0)
    """Added to the denominator."""

    def build(self, params: Groups) -> Optimizer:
        import torch

        settings = self.model_dump(exclude={"name", "groups", "regularization"})
        return torch.optim.Adagrad(params, **settings, fused=fused_if_whole(params, ("cpu",)))


class LBFGS(OptimizerSpec):
    """A quasi-Newton method, for a batch that holds all or most of the training rows."""

    lr: float = Field(1.0, ge=0)
    """The step length that is tried first."""
    max_iter: int = Field(20, ge=1)
    """Iterations on each batch."""
    history_size: int = Field(10, ge=1)
    """How many past steps estimate the curvature."""
    line_search_fn: Literal["strong_wolfe"] | None = "strong_wolfe"
    """Null: always step by lr."""

    @model_validator(mode="after")
    def _has_one_rate(self) -> Self:
        if any(group.lr is not None for group in self.groups):
            raise ValueError("lbfgs moves all weights by one step length; take lr out of groups")
        return self

    def build(self, params: Groups) -> Optimizer:
        import torch

        settings = self.model_dump(include={"lr", "max_iter", "history_size", "line_search_fn"})
        return torch.optim.LBFGS([p for group in params for p in group["params"]], **settings)


class Muon(OptimizerSpec):
    """Orthogonalised momentum on the hidden matrices, and AdamW on the other parameters."""

    decoupled_decay: ClassVar[bool] = True

    lr: float = Field(0.002, ge=0)
    """One rate for both, since Muon's steps are scaled to the size of AdamW's."""
    weight_decay: float = Field(0.01, ge=0)
    """Each update shrinks the weights by lr times this."""
    momentum: Beta = 0.95
    """How slowly Muon's average of the gradient forgets."""
    nesterov: bool = True
    """Look ahead along the momentum."""
    ns_steps: int = Field(5, ge=1, lt=100)
    """Newton-Schulz iterations in each update."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """How slowly AdamW's two averages forget."""

    @property
    def marks_hidden_matrices(self) -> bool:
        return True

    def build(self, params: Groups) -> Optimizer:
        import torch

        from pipeline.optim.combined import Paired

        muon = self.model_dump(include={"lr", "weight_decay", "momentum", "nesterov", "ns_steps"})
        adamw = self.model_dump(include={"lr", "weight_decay", "betas"})
        return Paired(
            params,
            lambda own: torch.optim.Muon(own, **muon, adjust_lr_fn="match_rms_adamw"),
            lambda own: torch.optim.AdamW(own, **adamw, fused=fused(own)),
        )


@hookimpl
def pipeline_components() -> dict[str, type[OptimizerSpec]]:
    return {
        "adamw": AdamW,
        "sgd": SGD,
        "adam": Adam,
        "adagrad": Adagrad,
        "lbfgs": LBFGS,
        "muon": Muon,
        "custom": CustomOptimizer,
        "from_model": FromModel,
        "lightning_cli": LightningCLIOptimizer,
    }
