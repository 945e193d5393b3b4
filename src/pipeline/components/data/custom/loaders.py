"""Reads a user's own DataLoader, with its batch size, its order and its workers."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from pipeline.components.data.custom.splits import (
    Raw,
    UserSplit,
    groups,
    load_indexed,
    replayed,
    row_count,
    shield_workers,
)
from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.data.splits import batch_seed
from pipeline.core.compat.lightning import has_length
from pipeline.core.plugin.data import Batch, Plan

Order = list[list[Any]]
"""The rows of each batch in one pass."""


def _batch_of_rank(group: Sequence[Any], sizes: Sequence[int], plan: Plan) -> Raw:
    """Returns this rank's batch of the group, or a dummy with a share of 0 if none is left."""
    if plan.rank >= len(group):
        return group[0], sum(sizes), 0.0
    return group[plan.rank], sum(sizes), sizes[plan.rank] / sum(sizes)


class LoaderSplit(UserSplit):
    """A loader read by a plan, as built-in models need. Ranks take its batches in turn."""

    def __init__(self, loader: Any, hooks: Callable[[Any, Plan], Any] | None = None) -> None:
        """`hooks` are a DataModule's, which each batch goes through."""
        self.loader, self.hooks = loader, hooks
        self.further: list[LoaderSplit] = []
        """The other loaders, where a DataModule gives several for validation or for the test."""
        shield_workers(loader)
        self.is_indexed = (
            type(loader) is DataLoader
            and loader.batch_sampler is not None
            and not isinstance(loader.dataset, IterableDataset)
        )
        self._count = len(loader) if self.is_indexed else _known_length(loader)

    @functools.cached_property
    def rows(self) -> int | None:  # type: ignore[override]
        """The number of rows. It is counted only when asked for, since that reads the sampler."""
        return sum(map(len, self._order_of(Plan(1)))) if self.is_indexed else None

    def batch_count(self, plan: Plan) -> int | None:
        if self._count is None:
            return None
        if plan.every_nth > 1:
            return len(self._order_of(plan)) if self.is_indexed else None
        return -(-self._count // plan.world_size)

    def raw_batches(self, plan: Plan) -> Iterator[Raw]:
        for position, (raw, rows, share) in enumerate(self._read(plan), plan.start):
            if self.hooks:
                # The hooks must not repeat the draws that loaded the batch.
                seed = batch_seed(plan, position * plan.world_size + plan.rank) ^ 1
                with isolated_randomness(seed):
                    raw = self.hooks(raw, plan)
            yield raw, rows, share

    def loader_batches(self, plan: Plan) -> Iterator[Batch]:
        """Yields the batches as the loader makes them, for a caller that runs the hooks itself."""
        nothing: Any = None
        for raw, rows, share in self._read(plan):
            yield Batch(nothing, nothing, None, rows, float(rows), share, raw)

    def set_generator_states(self, states: Sequence[torch.Tensor]) -> None:
        for generator, state in zip(self._generators(), states, strict=True):
            generator.set_state(state)

    def unshuffled(self) -> "LoaderSplit":
        if not self.is_indexed:
            return self
        kept = ("collate_fn", "num_workers", "drop_last", "pin_memory")
        size = self.loader.batch_size or len(self._order_of(Plan(1))[0])
        options = {name: getattr(self.loader, name) for name in kept}
        split = LoaderSplit(DataLoader(self.loader.dataset, size, **options), self.hooks)
        split.convert = self.convert
        return split

    def _read(self, plan: Plan) -> Iterator[Raw]:
        if self.is_indexed:
            turns = groups(self._order_of(plan), plan.world_size)
            parts = [_batch_of_rank(turn, [len(part) for part in turn], plan) for turn in turns]
            return load_indexed(self.loader, parts, plan)
        batches = replayed(lambda: self._seeded_loader(plan), plan)
        if hasattr(self.loader, "flattened"):
            batches = (batch for batch, *_ in batches)  # A CombinedLoader adds two indices.
        turns = groups(itertools.islice(batches, 0, None, plan.every_nth), plan.world_size)
        dealt = (_batch_of_rank(turn, [row_count(batch) for batch in turn], plan) for turn in turns)
        return itertools.islice(dealt, plan.start, None)

    def _order_of(self, plan: Plan) -> Order:
        """Returns the rows of each batch, in an order that follows from the plan alone."""
        states = [generator.get_state() for generator in self._generators()]
        with isolated_randomness(batch_seed(plan, 0)):
            batches = [list(indices) for indices in self._seeded_loader(plan).batch_sampler]
        self.set_generator_states(states)
        if plan.every_nth == 1 or not batches:
            return batches
        rows = itertools.islice(itertools.chain(*batches), 0, None, plan.every_nth)
        return list(groups(rows, len(batches[0])))

    def _seeded_loader(self, plan: Plan) -> Any:
        for generator in self._generators():
            generator.manual_seed(batch_seed(plan, 0))
        for holder in self._holders():
            if getattr(holder, "set_epoch", None):
                holder.set_epoch(plan.epoch)
        return self.loader

    def _generators(self) -> list[torch.Generator]:
        found = [getattr(holder, "generator", None) for holder in self._holders()]
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _holders(self) -> Iterator[Any]:
        for loader in getattr(self.loader, "flattened", [self.loader]):
            batch_sampler = getattr(loader, "batch_sampler", None)
            yield from (loader, getattr(loader, "sampler", None), batch_sampler)
            yield getattr(batch_sampler, "sampler", None)


def _known_length(loader: Any) -> int | None:
    """Returns the length of a DataLoader subclass or a CombinedLoader, unless it streams."""
    parts = getattr(loader, "flattened", [loader])
    if not parts or any(isinstance(getattr(p, "dataset", None), IterableDataset) for p in parts):
        return None
    if not hasattr(loader, "flattened"):
        return len(loader) if isinstance(loader, DataLoader) and has_length(loader) else None
    iter(loader)  # A CombinedLoader knows its length only once it has an iterator.
    length = len(loader)
    loader.reset()
    return length
