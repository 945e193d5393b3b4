"""Reads users' Datasets and loaders so that each batch depends on the plan alone."""

import functools
import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from pipeline.data.randomness import isolated_randomness
from pipeline.data.splits import batch_seed, rank_part, row_order
from pipeline.machine import die_with_parent
from pipeline.plugin.data import Batch, Plan, Split

SHUFFLE_POOL = 2048
# One rank's raw batch, the rows in the whole batch, and this rank's share of them.
Raw = tuple[Any, int, float]


def row_count(batch: Any) -> int:
    """The length of the first tensor in a batch."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else 1
    items = list(batch.values()) if hasattr(batch, "values") else batch
    if isinstance(items, list | tuple) and items:
        return len(items) if isinstance(items[0], str) else row_count(items[0])
    return 1


class UserSplit(Split):
    convert: Callable[[Any], tuple[Any, Any]] = staticmethod(lambda batch: (None, None))
    """Takes the model's inputs and targets out of a raw batch, once the schema is known."""

    def raw_batches(self, plan: Plan) -> Iterator[Raw]:
        raise NotImplementedError

    def batches(self, plan: Plan) -> Iterator[Batch]:
        for raw, rows, share in self.raw_batches(plan):
            yield Batch(*self.convert(raw), None, rows, float(rows), share, raw)


class _SeededBatches(Dataset[Any]):
    """Its items are whole batches, each made under its own seed, in whichever process."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self.dataset, self.collate = dataset, collate

    def __getitem__(self, job: tuple[int, Sequence[Any]]) -> Any:
        seed, indices = job
        with isolated_randomness(seed):
            if fetch_many := getattr(self.dataset, "__getitems__", None):
                return self.collate(fetch_many(indices))
            return self.collate([self.dataset[index] for index in indices])


def _load_indexed(
    loader: DataLoader[Any], parts: list[tuple[Sequence[Any], int, float]], plan: Plan
) -> Iterator[Raw]:
    """Loads each (indices, rows, share) from `plan.start` on, with the loader's settings."""
    jobs = [
        (batch_seed(plan, position * plan.world_size + plan.rank), parts[position][0])
        for position in range(plan.start, len(parts))
    ]
    batches = DataLoader(
        _SeededBatches(loader.dataset, loader.collate_fn),
        batch_size=None,
        sampler=jobs,
        collate_fn=_unchanged,
        num_workers=loader.num_workers,
        pin_memory=torch.device(plan.device).type == "cuda",
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        generator=torch.Generator(),  # Or it would draw on the global state.
    )
    for batch, (_, rows, share) in zip(batches, parts[plan.start :], strict=True):
        yield batch, rows, share


def _shield_workers(loader: Any) -> None:
    if isinstance(loader, DataLoader):
        loader.worker_init_fn = functools.partial(_start_worker, loader.worker_init_fn)


def _start_worker(users_start: Callable[[int], None] | None, number: int) -> None:
    # In a group of its own, a worker outlasts Ctrl-C until the run has saved.
    os.setpgid(0, 0)
    die_with_parent()
    if users_start:
        users_start(number)


def _unchanged(batch: Any) -> Any:
    return batch


def _replayed(make: Callable[[], Iterable[Any]], plan: Plan) -> Iterator[Any]:
    """An iterable's items, each drawn under its own seed, so that a second pass repeats them."""
    with isolated_randomness(batch_seed(plan, 0)):
        items = iter(make())
    for position in itertools.count(1):
        with isolated_randomness(batch_seed(plan, position)):
            item = next(items, items)
        if item is items:
            return
        yield item


def _deal(group: Sequence[Any], sizes: Sequence[int], plan: Plan) -> Raw:
    """Of one loader batch for each rank, this rank's; a stand-in if the loader ran out."""
    if plan.rank >= len(group):
        return group[0], sum(sizes), 0.0
    return group[plan.rank], sum(sizes), sizes[plan.rank] / sum(sizes)


def _groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while group := list(itertools.islice(iterator, size)):
        yield group


class DatasetSplit(UserSplit):
    """Some rows of a Dataset that can be indexed."""

    rows: int

    def __init__(self, dataset: Any, indices: np.ndarray[Any, Any], workers: int) -> None:
        self.loader = DataLoader(dataset, num_workers=workers)
        _shield_workers(self.loader)
        self.indices, self.rows = indices, len(indices)

    def raw_batches(self, plan: Plan) -> Iterator[Raw]:
        parts = []
        for group in _groups(self.indices[row_order(self.rows, plan)].tolist(), plan.batch_size):
            part, _, share = rank_part(len(group), None, plan)
            parts.append((group[part], len(group), share))
        return _load_indexed(self.loader, list(parts), plan)


class StreamSplit(UserSplit):
    """The rows of an IterableDataset that `keeps` picks by their number."""

    rows = None

    def __init__(self, dataset: Iterable[Any], keeps: Callable[[int], bool]) -> None:
        self.dataset, self.keeps = dataset, keeps

    def raw_batches(self, plan: Plan) -> Iterator[Raw]:
        batches = _replayed(lambda: _groups(self._rows(plan), plan.batch_size), plan)
        for group in itertools.islice(batches, plan.start, None):
            part, _, share = rank_part(len(group), None, plan)
            yield default_collate(group[part]), len(group), share

    def _rows(self, plan: Plan) -> Iterator[Any]:
        kept = (row for number, row in enumerate(self.dataset) if self.keeps(number))
        rows = itertools.islice(kept, 0, None, plan.every_nth)
        if not plan.shuffle:
            yield from rows
            return
        draws = random.Random(batch_seed(plan, 0))
        pool = list(itertools.islice(rows, SHUFFLE_POOL))
        for row in rows:
            slot = draws.randrange(SHUFFLE_POOL)
            yield pool[slot]
            pool[slot] = row
        draws.shuffle(pool)
        yield from pool


class LoaderSplit(UserSplit):
    """A user's loader, with its own batch size and order. Ranks take its batches in turn."""

    def __init__(self, loader: Any, transform: Callable[[Any, Plan], Any] | None = None) -> None:
        self.loader, self.transform = loader, transform
        _shield_workers(loader)
        self.is_indexed = (
            type(loader) is DataLoader
            and loader.batch_sampler is not None
            and not isinstance(loader.dataset, IterableDataset)
        )
        self.rows = sum(map(len, self._index_batches(Plan(1)))) if self.is_indexed else None

    def batch_count(self, plan: Plan) -> int | None:
        return -(-len(self.loader) // plan.world_size) if self.is_indexed else None

    def raw_batches(self, plan: Plan) -> Iterator[Raw]:
        if self.is_indexed:
            groups = _groups(self._index_batches(plan), plan.world_size)
            parts = [_deal(group, [len(part) for part in group], plan) for group in groups]
            raws = _load_indexed(self.loader, parts, plan)
        else:
            batches = _replayed(lambda: self._seeded_loader(plan), plan)
            groups = _groups(itertools.islice(batches, 0, None, plan.every_nth), plan.world_size)
            dealt = (_deal(group, [row_count(b) for b in group], plan) for group in groups)
            raws = itertools.islice(dealt, plan.start, None)
        for position, (raw, rows, share) in enumerate(raws, plan.start):
            if self.transform:
                # Another seed than the one that the batch was loaded under.
                seed = batch_seed(plan, position * plan.world_size + plan.rank) ^ 1
                with isolated_randomness(seed):
                    raw = self.transform(raw, plan)
            yield raw, rows, share

    def _seeded_loader(self, plan: Plan) -> Any:
        samplers = [getattr(self.loader, name, None) for name in ("sampler", "batch_sampler")]
        for holder in (self.loader, *samplers, getattr(samplers[1], "sampler", None)):
            if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
                generator.manual_seed(batch_seed(plan, 0))
            if set_epoch := getattr(holder, "set_epoch", None):
                set_epoch(plan.epoch)
        return self.loader

    def _index_batches(self, plan: Plan) -> list[list[Any]]:
        with isolated_randomness(batch_seed(plan, 0)):
            batches = [list(indices) for indices in self._seeded_loader(plan).batch_sampler]
        if plan.every_nth == 1 or not batches:
            return batches
        rows = itertools.islice(itertools.chain(*batches), 0, None, plan.every_nth)
        return list(_groups(rows, len(batches[0])))
