"""The built-in optimizers, `custom` for any class, and `from_model` for a module's own."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from pipeline.components.optim import classes
from pipeline.components.optim.fused import Groups, fused, fused_if_whole
from pipeline.components.optim.rule_spec import UpdateRuleSpec
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.custom import Custom, call, locate
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.optimizer import (
    OptimizerContext,
    OptimizerNeeds,
    OptimizerSpec,
    ParameterGroup,
    log_interval,
)

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from pipeline.core.plugin.config import Config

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

    decoupled_decay: ClassVar[bool] = False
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

        settings = self.model_dump(exclude={"name", "groups", "regularization", "head"})
        return torch.optim.Adagrad(params, **settings, fused=fused_if_whole(params, ("cpu",)))


class LBFGS(OptimizerSpec):
    """A quasi-Newton method, for a batch that holds all or most of the training rows."""

    decoupled_decay: ClassVar[bool] = False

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
        for group in self.groups:
            if group.lr is not None or group.lr_scale is not None or group.has_own_keys:
                raise ValueError(
                    "lbfgs moves all weights by one step length; take lr out of groups, which "
                    "may only set weight_decay or freeze"
                )
        return self

    def build(self, params: Groups) -> Optimizer:
        import torch

        settings = self.model_dump(include={"lr", "max_iter", "history_size", "line_search_fn"})
        return torch.optim.LBFGS([p for group in params for p in group["params"]], **settings)


class Muon(OptimizerSpec):
    """Orthogonalised momentum on the hidden matrices, and AdamW on the other parameters."""

    decoupled_decay: ClassVar[bool] = True
    needs: ClassVar[OptimizerNeeds | None] = OptimizerNeeds()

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

        from pipeline.components.optim.combined import hidden_and_others

        muon = self.model_dump(include={"lr", "weight_decay", "momentum", "nesterov", "ns_steps"})
        adamw = self.model_dump(include={"lr", "weight_decay", "betas"})
        return hidden_and_others(
            params,
            lambda own: torch.optim.Muon(own, **muon, adjust_lr_fn="match_rms_adamw"),
            lambda own: torch.optim.AdamW(own, **adamw, fused=fused(own)),
        )


class CustomOptimizer(Custom, OptimizerSpec):
    """Any optimizer class, by its import path."""

    lr: float | None = Field(None, ge=0)  # type: ignore[assignment]
    """Null: the class's own default."""
    weight_decay: float | None = Field(None, ge=0)  # type: ignore[assignment]
    """Null: the class's own default."""
    use_muon: bool = False
    """Mark the groups of hidden matrices with `use_muon`. Done anyway if the class asks for it."""
    matrices_only: bool = False
    """Give the class the hidden matrices, and AdamW the rest. Done anyway if it takes only 2D."""

    @model_validator(mode="after")
    def _penalty_has_strength(self) -> Self:
        if self.regularization != "l2" and self.weight_decay is None:
            raise ValueError(f"regularization={self.regularization} needs a weight_decay")
        return self

    @model_validator(mode="after")
    def _needs_are_known(self) -> Self:
        typed = (self.model_extra or {}).get("needs", {})
        fields = [field.name for field in dataclasses.fields(OptimizerNeeds)]
        if not isinstance(typed, dict) or not all(isinstance(v, bool) for v in typed.values()):
            raise ValueError("declare a need as +optimizer.needs.FIELD=true, or =false")
        for name in typed:
            if name not in fields:
                raise ValueError(f"needs has no '{name}'. {suggest(name, fields).rstrip('.')}")
        return self

    @property
    def typed_needs(self) -> dict[str, bool]:
        """The fields of `OptimizerNeeds` that the user set, with +optimizer.needs.FIELD."""
        return dict((self.model_extra or {}).get("needs", {}))

    @property
    def node(self) -> dict[str, Any]:
        """The class and its arguments."""
        arguments = {name: value for name, value in self.arguments.items() if name != "needs"}
        return {"_target_": self.import_path, **arguments}

    @property
    def targets(self) -> list[Any]:
        """The class, and then each one that it wraps."""
        return [target for target, _, _ in classes.chain(self.node, "optimizer")]

    @property
    def marks_hidden_matrices(self) -> bool:
        return self.use_muon or self.matrices_only

    @property
    def uses_model(self) -> bool:
        return any(map(classes.takes_model_or_names, self.targets))

    def search_space(self) -> dict[str, str]:
        innermost = self.targets[-1]
        default = getattr(inspect.signature(innermost).parameters.get("lr"), "default", None)
        known = default if isinstance(default, int | float) else None
        return {"lr": log_interval(self.lr or known or 0.001)}

    def unnamed_wrapped(self) -> str | None:
        """Returns the argument that takes the wrapped optimizer, if the config leaves it out."""
        slot = classes.wrapped_slot(locate(self.import_path, "optimizer._target_"))
        return None if slot in self.arguments else slot

    def build(self, params: Groups, context: OptimizerContext | None = None) -> Optimizer:
        import torch

        from pipeline.components.optim.combined import Adopted, hidden_and_others

        shared = self.model_dump(include={"lr", "weight_decay"}, exclude_none=True)
        model = context.model if context else None

        def own(groups: Groups) -> Optimizer:
            built: Any = classes.build_class(self.node, "optimizer", groups, shared, model)
            is_foreign = hasattr(built, "param_groups") and not isinstance(
                built, torch.optim.Optimizer
            )
            optimizer: Optimizer = Adopted(built) if is_foreign else built
            return optimizer

        def adamw(groups: Groups) -> Optimizer:
            # The class's rate and decay are on another scale than AdamW's.
            is_legacy = "inherited" not in groups[0]
            given = [classes.users_settings(group, shared) for group in groups]
            optimizer = torch.optim.AdamW(given, weight_decay=0.01 if is_legacy else 0.0)
            classes.scale_rates(optimizer, groups)
            return optimizer

        return hidden_and_others(params, own, adamw) if self.matrices_only else own(params)


class FromModel(OptimizerSpec):
    """The LightningModule's own `configure_optimizers`. The default for a module that has one."""

    from_model: ClassVar[bool] = True

    # The module decides all of these, so they are not config keys.
    lr: ClassVar[None] = None  # type: ignore[misc]
    weight_decay: ClassVar[None] = None  # type: ignore[misc]
    regularization: ClassVar[None] = None  # type: ignore[misc]
    head: ClassVar[None] = None  # type: ignore[misc]
    groups: ClassVar[list[ParameterGroup]] = []  # type: ignore[misc]

    @model_validator(mode="before")
    @classmethod
    def _has_no_keys(cls, values: Any) -> Any:
        keys = [key for key in values if key != "name"] if isinstance(values, dict) else []
        if keys:
            raise ValueError(
                f"from_model has no '{keys[0]}', since the module sets up its own optimizer. "
                "Pass the value to the module, or choose another, such as optimizer=adamw"
            )
        return values

    def build(self, params: list[dict[str, Any]]) -> Optimizer:
        raise UserError(
            "optimizer=from_model needs a LightningModule with its own `configure_optimizers`, "
            "under trainer=lightning. Choose an optimizer, such as optimizer=adamw."
        )

    def search_space(self) -> dict[str, str]:
        return {}


class LightningCLIOptimizer(Custom, FromModel):
    """The `optimizer` of a LightningCLI file. It becomes the module's `configure_optimizers`."""

    lr_scheduler: dict[str, Any] | None = None
    """A scheduler as {_target_: ...}. Lightning steps it after each epoch."""

    @model_validator(mode="before")
    @classmethod
    def _has_no_keys(cls, values: Any) -> Any:
        """Unlike `from_model` it has keys, and they go to the class."""
        return values

    def configure_optimizers(self, module: nn.Module) -> Any:
        from torch.optim.lr_scheduler import ReduceLROnPlateau

        target = locate(self.import_path, "optimizer._target_")
        optimizer = call(target, "optimizer", self.arguments, module.parameters())
        if self.lr_scheduler is None:
            return optimizer
        arguments, key = dict(self.lr_scheduler), "optimizer.lr_scheduler"
        target = locate(str(arguments.pop("_target_", "")), f"{key}._target_")
        scheduler = call(target, key, arguments, optimizer)
        schedule = {"scheduler": scheduler}
        if isinstance(scheduler, ReduceLROnPlateau):
            schedule["monitor"] = getattr(scheduler, "monitor", None)
        return {"optimizer": optimizer, "lr_scheduler": schedule}


def choose_optimizer(config: Config, model: nn.Module) -> Config:
    """Switches to `from_model` if the user picked no optimizer and the model has its own.

    The optimizer of a LightningCLI file is given to the module here, as LightningCLI does.
    """
    if isinstance(config.optimizer, LightningCLIOptimizer):
        vars(model)["configure_optimizers"] = functools.partial(
            config.optimizer.configure_optimizers, model
        )
        return config
    if config.picked("optimizer") or not has_own_optimizer(model):
        return config
    return config.model_copy(update={"optimizer": FromModel(name="from_model")})


def has_own_optimizer(model: nn.Module) -> bool:
    definers = [base for base in type(model).__mro__ if "configure_optimizers" in vars(base)]
    return len(definers) > 1 and any(base.__name__ == "LightningModule" for base in definers)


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
