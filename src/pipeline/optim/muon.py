"""torch's Muon and AdamW as one optimizer, so that one schedule and one checkpoint serve both."""

from collections.abc import Callable
from typing import Any

import torch


class MuonWithAdamW(torch.optim.Optimizer):
    def __init__(
        self, params: list[dict[str, Any]], muon: dict[str, Any], adamw: dict[str, Any]
    ) -> None:
        groups = [part for group in params for part in _marked(group)]
        self.parts: dict[bool, torch.optim.Optimizer] = {}
        # Each part writes its own settings into its groups.
        if matrices := [group for group in groups if group["use_muon"]]:
            self.parts[True] = torch.optim.Muon(matrices, **muon)
        if others := [group for group in groups if not group["use_muon"]]:
            self.parts[False] = torch.optim.AdamW(others, **adamw)
        super().__init__(groups, {key: muon[key] for key in ("lr", "weight_decay")})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for use_muon, part in self.parts.items():
            # Loading a checkpoint replaces both of these.
            part.state = self.state
            part.param_groups = [g for g in self.param_groups if g["use_muon"] == use_muon]
            part.step()
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"parts": self.parts}


def _marked(group: dict[str, Any]) -> list[dict[str, Any]]:
    """In a group that was made without sight of the model, every matrix counts as hidden."""
    if "use_muon" in group:
        return [group]
    settings = {key: value for key, value in group.items() if key != "param_names"}
    return [
        settings | {"params": params, "use_muon": use_muon}
        for use_muon in (True, False)
        if (params := [param for param in group["params"] if (param.ndim == 2) == use_muon])
    ]
