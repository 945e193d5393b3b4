"""Hands a split's batches to Lightning, epoch by epoch, from where the run stands."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl

from pipeline.plugin.data import Batch, Plan, Split


class Feed:
    def __init__(self, split: Split, plan: Plan, trainer: pl.Trainer, for_own_module: bool) -> None:
        """`plan` holds the epoch and the position at which to begin."""
        self.split, self.plan, self.trainer = split, plan, trainer
        self.for_own_module = for_own_module
        self.sizes: deque[tuple[int, float]] = deque()
        """The rows and the weight of each batch handed out, until the bridge takes them."""

    def __len__(self) -> int:
        if (count := self.split.batch_count(self.plan)) is None:
            raise TypeError("the length is unknown")  # Lightning then reads one batch ahead.
        return count

    def __iter__(self) -> Iterator[Any]:
        epoch = self.trainer.current_epoch
        plan = dataclasses.replace(
            self.plan,
            epoch=epoch,
            start=self.plan.start if epoch == self.plan.epoch else 0,
            rank=self.trainer.global_rank,
            device=self.trainer.strategy.root_device,
        )
        self.sizes.clear()
        return self._windows(self.split.batches(plan))

    def _windows(self, batches: Iterator[Batch]) -> Iterator[Any]:
        while window := list(itertools.islice(batches, self.trainer.accumulate_grad_batches)):
            # Lightning and DDP average evenly over batches and ranks. The scale makes that a
            # mean over the update's rows, however they fall.
            parts = self.trainer.accumulate_grad_batches * self.plan.world_size
            total = sum(batch.weight for batch in window)
            for batch in window:
                self.sizes.append((batch.rows, batch.weight))
                if self.for_own_module:
                    yield (
                        [batch.inputs, batch.targets] if batch.original is None else batch.original
                    )
                else:
                    scale = parts * batch.share * batch.weight / total
                    yield batch.inputs, batch.targets, batch.weights, scale
