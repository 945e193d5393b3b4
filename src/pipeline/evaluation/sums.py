"""The usual metrics, as weighted sums: a few operations a batch, and no wait for the device."""

import math
from typing import Literal

import torch
from torch.nn import functional

from pipeline.plugin.schema import Schema

Direction = Literal["min", "max"]
DIRECTIONS: dict[str | None, dict[str, Direction]] = {
    "classification": {"accuracy": "max"},
    "regression": {"rmse": "min", "mae": "min", "r2": "max"},
    "next_token": {"bits_per_byte": "min", "accuracy": "max", "perplexity": "min"},
    None: {},
}
DEFAULTS = {task: [key for key in keys if key != "perplexity"] for task, keys in DIRECTIONS.items()}


def precise_dtype(device: torch.device) -> torch.dtype:
    """Single precision would lose a target's spread beside a large mean. MPS has no other."""
    return torch.float32 if device.type == "mps" else torch.float64


class Sums:
    """One pass's sums, over rows, of the loss and of the terms that the task's metrics need."""

    def __init__(self, schema: Schema, with_metrics: bool, device: torch.device) -> None:
        self._schema = schema
        self._with_metrics = with_metrics
        self._dtype = precise_dtype(device)
        self._total = torch.zeros((), dtype=self._dtype, device=device)
        self._origin: torch.Tensor | None = None
        self._weight = 0.0

    def add(
        self,
        loss: torch.Tensor,
        outputs: torch.Tensor,
        targets: torch.Tensor,
        weights: torch.Tensor | None,
        weight: float,
    ) -> None:
        """`loss` is the batch's weighted mean, and `weight` the sum of its `weights`."""
        sums = loss.reshape(1).to(self._dtype) * weight
        if self._with_metrics:
            terms = self._terms(outputs, targets)
            weighted = terms.sum(0) if weights is None else weights.to(self._dtype) @ terms
            sums = torch.cat([sums, weighted])
        self._total = self._total + sums
        self._weight += weight

    def _terms(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """[rows, terms], in the order that `compute` reads them."""
        rows = len(targets)
        if self._schema.task == "regression":
            values = targets.reshape(rows, -1).to(self._dtype)
            errors = outputs.reshape(rows, -1).to(self._dtype) - values
            # Measured from the first row, so that a constant target has a variance of exactly 0.
            self._origin = values[0] if self._origin is None else self._origin
            shifted = values - self._origin
            return torch.cat([errors.square(), errors.abs(), shifted, shifted.square()], dim=1)
        correct = (outputs.argmax(-1) == targets).to(self._dtype)
        if self._schema.task == "classification":
            return correct.unsqueeze(1)
        nats = functional.cross_entropy(outputs.flatten(0, -2), targets.flatten(), reduction="none")
        return torch.stack([correct, nats.view_as(correct).to(self._dtype)], dim=2).mean(1)

    def compute(self) -> dict[str, float]:
        if not self._weight:
            return {"loss": math.nan}
        means = self._total.cpu() / self._weight
        values = {"loss": float(means[0])}
        if not self._with_metrics:
            return values
        if self._schema.task == "regression":
            squared, absolute, mean, square = means[1:].view(4, -1)
            scale = torch.tensor(self._schema.target_scale, dtype=means.dtype)
            variance = square - mean.square()
            values["rmse"] = float((squared.sqrt() * scale).mean())
            values["mae"] = float((absolute * scale).mean())
            values["r2"] = float((1 - squared / variance).where(variance > 0, math.nan).mean())
        else:
            values["accuracy"] = float(means[1])
        if self._schema.task == "next_token":
            values["bits_per_byte"] = float(means[2]) / math.log(2)
            values["perplexity"] = float(means[2].exp())
        return values
