"""The batches of a stack: for each trial, the rows that its own plan gives."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.data.splits import IndexedSplit, TensorSplit, row_order
from pipeline.plugin.data import Plan


class Batches(NamedTuple):
    """Trials are the first axis."""

    inputs: Tensor
    targets: Tensor
    weights: Tensor | None
    total_weights: list[float]
    ends_epoch: bool

    def of(self, trial: int) -> "Batches":
        """A copy, which lies in memory as a lone trial's batch does."""
        row = slice(trial, trial + 1)
        weights = None if self.weights is None else self.weights[row].clone()
        own = self.inputs[row].clone(), self.targets[row].clone(), weights
        return Batches(*own, self.total_weights[row], self.ends_epoch)


def stacked_batches(split: IndexedSplit, plans: Sequence[Plan]) -> Iterator[Batches]:
    """Without end. The plans may differ only in their seeds."""
    size, device = plans[0].batch_size, plans[0].device
    while True:
        order = np.stack([row_order(split.rows, plan) for plan in plans])
        indices = torch.from_numpy(order).to(split.index_device(plans[0]))
        for first in range(plans[0].start * size, split.rows, size):
            span = slice(first, first + size)
            inputs, targets = _gather(split, indices[:, span], plans, first // size)
            weights, totals = None, [float(inputs.shape[1])] * len(plans)
            if split.training_weights is not None:
                values = split.training_weights[order[:, span]]
                weights = torch.from_numpy(values).to(device)
                totals = values.sum(1, dtype=np.float64).tolist()
            inputs, targets = inputs.to(device, non_blocking=True), targets.to(device)
            yield Batches(inputs, targets, weights, totals, span.stop >= split.rows)
        plans = [dataclasses.replace(plan, epoch=plan.epoch + 1, start=0) for plan in plans]


def _gather(
    split: IndexedSplit, indices: Tensor, plans: Sequence[Plan], position: int
) -> tuple[Tensor, Tensor]:
    if type(split) is TensorSplit:  # Nothing depends on the plan, so one call serves all trials.
        inputs, targets = split.gather(indices.flatten(), plans[0], position)
        return inputs.unflatten(0, indices.shape), targets.unflatten(0, indices.shape)
    rows = {plan.seed: (own, plan) for own, plan in zip(indices, plans, strict=True)}
    by_seed = {seed: split.gather(own, plan, position) for seed, (own, plan) in rows.items()}
    pairs = [by_seed[plan.seed] for plan in plans]
    return torch.stack([pair[0] for pair in pairs]), torch.stack([pair[1] for pair in pairs])
