"""`optimizer=custom`: any optimizer class, and the conventions by which such classes are built."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from pipeline.errors import UserError
from pipeline.optim.fused import Groups
from pipeline.plugin.custom import Custom, call, instantiate, locate
from pipeline.plugin.optimizer import OptimizerSpec, log_interval

if TYPE_CHECKING:
    from torch.optim import Optimizer

WRAPPED_BY_DEFAULT = "torch.optim.AdamW"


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

    @property
    def marks_hidden_matrices(self) -> bool:
        return self.use_muon or self.matrices_only

    def search_space(self) -> dict[str, str]:
        target = locate(self.import_path, "optimizer._target_")
        if slot := _wrapped_slot(target):
            target, _ = _named(self.arguments.get(slot, WRAPPED_BY_DEFAULT), f"optimizer.{slot}")
        default = getattr(inspect.signature(target).parameters.get("lr"), "default", None)
        known = default if isinstance(default, int | float) else None
        return {"lr": log_interval(self.lr or known or 0.001)}

    def unnamed_wrapped(self) -> str | None:
        """The argument for the optimizer that the class wraps, if the config leaves it out."""
        slot = _wrapped_slot(locate(self.import_path, "optimizer._target_"))
        return None if slot in self.arguments else slot

    def build(self, params: Groups) -> Optimizer:
        import torch

        from pipeline.optim.combined import Adopted, Paired

        node = {"_target_": self.import_path, **self.arguments}
        own = functools.partial(self._construct, node, "optimizer")
        built = Paired(params, own, torch.optim.AdamW) if self.matrices_only else own(params)
        if not isinstance(built, torch.optim.Optimizer) and hasattr(built, "param_groups"):
            return Adopted(built)
        return built

    def _construct(self, node: Any, key: str, params: Groups) -> Any:
        target, arguments = _named(node, key)
        accepted = list(inspect.signature(target).parameters)
        if "model" in accepted and "model" not in arguments and _is_required(target, "model"):
            raise UserError(
                f"{key}._target_: {target.__name__} takes the whole model, and optimizers here "
                "are given parameter groups. Choose another class, or build it in the "
                "`configure_optimizers` of your own LightningModule."
            )
        if slot := _wrapped_slot(target):
            inner, inner_key = arguments.pop(slot, WRAPPED_BY_DEFAULT), f"{key}.{slot}"
            if slot == accepted[0]:
                return call(target, key, arguments, self._construct(inner, inner_key, params))
            base, settings = _named(inner, inner_key)
            call(base, inner_key, settings, [{"params": list(params[0]["params"])}])  # Checks them.
            arguments[slot] = functools.partial(base, **instantiate(settings, inner_key))
        for name, value in self.model_dump(include={"lr", "weight_decay"}).items():
            # The groups carry both too, for a class that takes them under **kwargs or not at all.
            if value is not None and name in accepted:
                arguments[name] = value
        return call(target, key, arguments, params)


def _named(node: Any, key: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The class and its arguments, from an import path or a mapping with `_target_`."""
    arguments = dict(node) if isinstance(node, dict) else {"_target_": node}
    if "_target_" not in arguments:
        raise UserError(f"{key}: name the class, as in +{key}._target_={WRAPPED_BY_DEFAULT}.")
    arguments.pop("_partial_", None)  # Hydra configs say so to mean "add the parameters later".
    return locate(str(arguments.pop("_target_")), f"{key}._target_"), arguments


def _is_required(target: Callable[..., Any], name: str) -> bool:
    return inspect.signature(target).parameters[name].default is inspect.Parameter.empty


def _wrapped_slot(target: Callable[..., Any]) -> str | None:
    """As the first argument it takes a built optimizer; after the parameters, a class."""
    for name in list(inspect.signature(target).parameters)[:2]:
        if name in ("optimizer", "base", "base_optimizer") and _is_required(target, name):
            return name
    return None
