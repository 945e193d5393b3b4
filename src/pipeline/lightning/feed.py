"""Hands a split's batches to Lightning's loops, in place of a DataLoader.

Built-in models and built-in data go this way, where a batch depends on its plan alone.
"""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from pipeline.data.custom.loaders import LoaderSplit
from pipeline.errors import UserError
from pipeline.plugin.data import Batch, Plan, Split

_LOADER_ATTRIBUTES = ("dataset", "batch_size", "collate_fn", "drop_last", "num_workers")
_SAMPLERS = ("sampler", "batch_sampler")


def loaders_of(split: Split) -> list[Split]:
    """A DataModule may give several loaders for one split."""
    return [split, *split.further] if isinstance(split, LoaderSplit) else [split]


def limited_count(split: Split, plan: Plan, limit: float, purpose: str) -> int | None:
    """The batches in a pass, under a count or a fraction as Lightning reads them."""
    count = split.batch_count(plan)
    if isinstance(limit, int):
        return limit if count is None else min(count, limit)
    if limit == 1:
        return count
    if count is None:
        raise UserError(f"The {purpose} data has no length, so limit its batches by a count.")
    if int(count * limit) == 0:
        raise UserError(f"{limit} of {count} {purpose} batches is less than one. Raise the limit.")
    return int(count * limit)


class Feed:
    """One pass over a split. `raw` gives batches as a user's LightningModule takes them."""

    def __init__(self, split: Split, plan: Plan, *, raw: bool) -> None:
        self.split, self.plan, self.raw = split, plan, raw

    def __getattr__(self, name: str) -> Any:
        """Users' code reads `trainer.train_dataloader.dataset` and the like."""
        is_users = name in _SAMPLERS and isinstance(self.split, LoaderSplit)
        if name not in _LOADER_ATTRIBUTES and not is_users:
            raise AttributeError(name)
        if name == "batch_size" and not isinstance(self.split, LoaderSplit):
            return self.plan.batch_size
        return getattr(getattr(self.split, "loader", None), name)

    def __len__(self) -> int:
        count = self.split.batch_count(self.plan)
        if count is None:
            raise TypeError("the length is unknown")  # Lightning then reads one batch ahead.
        return count

    def __iter__(self) -> Iterator[Any]:
        for batch in self.split.batches(self.plan):
            yield self._hand_out(batch, 1.0)

    def _hand_out(self, batch: Batch, scale: float) -> Any:
        if not self.raw:
            return batch.inputs, batch.targets, batch.weights, scale
        return [batch.inputs, batch.targets] if batch.original is None else batch.original


class TrainingFeed(Feed):
    """Epoch after epoch, from the epoch and the position in `plan`."""

    def __init__(self, split: Split, plan: Plan, trainer: Any, *, raw: bool) -> None:
        super().__init__(split, plan, raw=raw)
        self.trainer = trainer
        self.sizes: deque[tuple[int, float]] = deque()
        """The rows and the weight of each batch handed out, until they are taken."""
        self.accumulates = not raw
        """Whether to weigh each batch against the others of its update."""

    def __iter__(self) -> Iterator[Any]:
        trainer = self.trainer
        plan = dataclasses.replace(
            self.plan,
            epoch=trainer.current_epoch,
            start=self.plan.start if trainer.current_epoch == self.plan.epoch else 0,
            rank=trainer.global_rank,
            device=trainer.strategy.root_device,
        )
        self.sizes.clear()
        limit = trainer.num_training_batches - plan.start
        batches = self.split.batches(plan)
        batches = itertools.islice(batches, limit if isinstance(limit, int) else None)
        size = trainer.accumulate_grad_batches if self.accumulates else 1
        while window := list(itertools.islice(batches, size)):
            total = sum(batch.weight for batch in window)
            for batch in window:
                # Lightning and DDP average evenly over batches and ranks. The scale makes that a
                # mean over the update's rows, however they fall.
                parts = size * plan.world_size
                self.sizes.append((batch.rows, batch.weight))
                yield self._hand_out(batch, parts * batch.share * batch.weight / total)
