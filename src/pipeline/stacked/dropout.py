"""Dropout in a stack: each trial has its own rates and its own random stream."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Dropout:
    """One trial's masks. A site is the nth call of dropout in a forward pass."""

    def __init__(self, rates: Sequence[float], seed: int, device: torch.device) -> None:
        self.rates, self.generator = rates, torch.Generator(device).manual_seed(seed)
        if device.type == "cpu":  # The masks that the model would draw by itself.
            self.generator.set_state(torch.get_rng_state())
        self.drawn: dict[int, Tensor] = {}
        """This step's masks, so that computing the step again gives the same result."""

    def rate(self, site: int) -> float:
        return self.rates[site] if site < len(self.rates) else 0.0

    def mask(self, site: int, shape: Sequence[int]) -> Tensor:
        if site not in self.drawn:
            mask = self.drawn[site] = torch.ones(shape, device=self.generator.device)
            if (kept := 1 - self.rate(site)) < 1:
                mask.bernoulli_(kept, generator=self.generator).div_(kept or 1)
        return self.drawn[site]


def stacked_masks(dropouts: Sequence[Dropout], site: int, shape: Sequence[int]) -> Tensor | None:
    """[trials, *shape], or None if no trial drops anything here."""
    if not any(dropout.rate(site) for dropout in dropouts):
        return None
    return torch.stack([dropout.mask(site, shape) for dropout in dropouts])
