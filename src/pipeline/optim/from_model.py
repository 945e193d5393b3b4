"""`optimizer=from_model`: the optimizer that a LightningModule builds for itself."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import model_validator

from pipeline.errors import UserError
from pipeline.plugin.custom import Custom, call, locate
from pipeline.plugin.optimizer import OptimizerSpec, ParameterGroup

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

    from pipeline.plugin.config import Config


class FromModel(OptimizerSpec):
    """The LightningModule's own `configure_optimizers`. The default for a module that has one."""

    from_model: ClassVar[bool] = True

    # The module decides all of these, so they are not config keys.
    lr: ClassVar[None] = None  # type: ignore[misc]
    weight_decay: ClassVar[None] = None  # type: ignore[misc]
    regularization: ClassVar[None] = None  # type: ignore[misc]
    groups: ClassVar[list[ParameterGroup]] = []  # type: ignore[misc]

    @model_validator(mode="before")
    @classmethod
    def _has_no_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and (keys := [key for key in values if key != "name"]):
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
    """The config with `from_model`, if the user picked no optimizer and the model has its own.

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
