"""Hands a split's batches to Lightning's loops, in place of a DataLoader."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from pipeline.data.custom.loaders import LoaderSplit
from pipeline.data.randomness import get_random_state, isolated_randomness, set_random_state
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
    """One pass over a split, for a validation or test loop.

    `raw` gives batches as a user's LightningModule takes them. With `stock`, a user's loader draws
    on the global generators as it would under Lightning alone, and Lightning runs its batch hooks.
    """

    def __init__(self, split: Split, plan: Plan, *, raw: bool, stock: bool) -> None:
        self.split, self.plan, self.raw = split, plan, raw
        self.stock = split if stock and isinstance(split, LoaderSplit) else None
        self.draws_order = True
        self.sizes: deque[tuple[int, float]] = deque()
        """The rows and the weight of each batch handed out, until they are taken."""

    def __getattr__(self, name: str) -> Any:
        """Users' code reads `trainer.train_dataloader.dataset` and the like."""
        is_users = name in _SAMPLERS and isinstance(self.split, LoaderSplit)
        if name not in _LOADER_ATTRIBUTES and not is_users:
            raise AttributeError(name)
        if name == "batch_size" and not isinstance(self.split, LoaderSplit):
            return self.plan.batch_size
        return getattr(getattr(self.split, "loader", None), name)

    def __len__(self) -> int:
        if (count := self.split.batch_count(self.plan)) is None:
            raise TypeError("the length is unknown")  # Lightning then reads one batch ahead.
        return count

    def __iter__(self) -> Iterator[Any]:
        self.sizes.clear()
        order = self.stock.draw_order(self.plan) if self.stock and self.draws_order else None
        for batch in self._batches(self.plan, order):
            yield self._hand_out(batch, 1.0)

    def _batches(self, plan: Plan, order: list[Any] | None) -> Iterator[Batch]:
        return self.stock.loader_batches(plan, order) if self.stock else self.split.batches(plan)

    def _hand_out(self, batch: Batch, scale: float) -> Any:
        self.sizes.append((batch.rows, batch.weight))
        if not self.raw:
            return batch.inputs, batch.targets, batch.weights, scale
        return [batch.inputs, batch.targets] if batch.original is None else batch.original


class TrainingFeed(Feed):
    """Epoch after epoch, from the epoch and the position in `plan`."""

    def __init__(self, split: Split, plan: Plan, trainer: Any, *, raw: bool, stock: bool) -> None:
        super().__init__(split, plan, raw=raw, stock=stock)
        self.trainer = trainer
        self.between_batches: Callable[[], None] = lambda: None
        """Called when every hook of one batch has run, and none of the next."""
        self.accumulates = not raw
        """Whether to weigh each batch against the others of its update."""
        self._order: list[Any] | None = None
        self._before_draw: dict[str, Any] = {}
        if self.stock:
            self.stock.set_generator_states(self.stock.first_generator_states)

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
        self.between_batches()
        if self._before_draw.get("epoch") != plan.epoch:
            self._draw_order(plan)
        limit = trainer.num_training_batches - plan.start
        batches = self._batches(plan, self._order)
        batches = itertools.islice(batches, limit if isinstance(limit, int) else None)
        size = trainer.accumulate_grad_batches if self.accumulates else 1
        while window := list(itertools.islice(batches, size)):
            total = sum(batch.weight for batch in window)
            for batch in window:
                # Lightning and DDP average evenly over batches and ranks. The scale makes that a
                # mean over the update's rows, however they fall.
                parts = size * plan.world_size
                yield self._hand_out(batch, parts * batch.share * batch.weight / total)
                self.between_batches()

    def order_state(self) -> dict[str, Any]:
        """The generators as they were when the latest epoch was shuffled, and the loader's now."""
        return self._before_draw | {"now": self.stock.generator_states()} if self.stock else {}

    def restore_order(self, state: dict[str, Any]) -> None:
        if self.stock and state:
            self.stock.set_generator_states(state["generators"])
            with isolated_randomness(0):
                set_random_state(state["random"])
                self._draw_order(dataclasses.replace(self.plan, epoch=state["epoch"]))
            self.stock.set_generator_states(state["now"])

    def _draw_order(self, plan: Plan) -> None:
        if self.stock:
            own = self.stock.generator_states()
            self._before_draw = {
                "epoch": plan.epoch,
                "random": get_random_state(),
                "generators": own,
            }
            self._order = self.stock.draw_order(plan)
