"""Optimizers made of others, so that one schedule and one checkpoint serve the whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from pipeline.optim.fused import Groups

Builder = Callable[[Groups], Optimizer]


class Paired(Optimizer):
    """One optimizer for the hidden matrices, and another for the other parameters."""

    def __init__(self, params: Groups, for_matrices: Builder, for_others: Builder) -> None:
        groups = [part for group in params for part in _marked(group)]
        # Each part writes its own settings into its groups.
        self.parts = {
            hidden: build(own)
            for hidden, build in ((True, for_matrices), (False, for_others))
            if (own := [group for group in groups if group["use_muon"] == hidden])
        }
        super().__init__(groups, {})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for hidden, part in self.parts.items():
            # Loading a checkpoint replaces both of these.
            part.state = self.state
            part.param_groups = [g for g in self.param_groups if g["use_muon"] == hidden]
            part.step()
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"parts": self.parts}


def _marked(group: dict[str, Any]) -> Groups:
    """In a group that was made without sight of the model, every matrix counts as hidden."""
    if "use_muon" in group:
        return [group]
    settings = {key: value for key, value in group.items() if key != "param_names"}
    return [
        settings | {"params": params, "use_muon": hidden}
        for hidden in (True, False)
        if (params := [param for param in group["params"] if (param.ndim == 2) == hidden])
    ]


class Adopted(Optimizer):
    """Lets an object with an optimizer's methods pass where the class itself is asked for."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.defaults = inner, {}
        for name in ("step", "zero_grad", "state_dict", "load_state_dict"):
            setattr(self, name, getattr(inner, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)
