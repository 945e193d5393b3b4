"""Layers that a user's code releases during training, under an optimizer that we built."""

from collections.abc import Sequence
from typing import Any

from pipeline.compat.lightning import is_instance
from pipeline.console import warn_once
from pipeline.errors import UserError


def allow_new_groups(optimizers: Sequence[Any], callbacks: Sequence[Any]) -> None:
    """BaseFinetuning adds groups without names, which torch refuses beside named ones."""
    if any(is_instance(callback, "BaseFinetuning") for callback in callbacks):
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group.pop("param_names", None)


def check_none_left_out(model: Any, optimizers: Sequence[Any], is_legacy: bool) -> None:
    """A run that began in an earlier release goes on, and only gets a warning."""
    held = {
        param for each in optimizers for group in each.param_groups for param in group["params"]
    }
    for name, param in model.named_parameters():
        if param.requires_grad and param not in held:
            problem = (
                f"{name} was unfrozen during training, but did not train: the optimizer holds "
                "only what was trainable at the start. Release layers with Lightning's "
                "BaseFinetuning, or use your module's own configure_optimizers."
            )
            if not is_legacy:
                raise UserError(problem)
            warn_once(problem)
            return
