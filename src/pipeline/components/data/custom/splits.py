"""Reads users' Datasets and streams so that each batch depends on the plan alone."""

import functools
import itertools
import multiprocessing
import os
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from pipeline.components.data.custom.batches import inputs_and_targets, target_key
from pipeline.components.data.custom.hidden_state import StateWatch, warn_of_changes
from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.data.splits import batch_seed, rank_part, row_order
from pipeline.core.compat.torch import tree_leaves
from pipeline.core.errors import UserError
from pipeline.core.machine import die_with_parent
from pipeline.core.plugin.data import Batch, Plan, Split
from pipeline.core.processes import is_running

WATCHED_ROWS = 2048
_ORDER_CHANGED = (
    "the stream gives other rows on each pass, and is divided by position. If it shuffles, "
    "held-out rows are trained on. Leave the shuffling out, return a dict with a stream for each "
    "of train, validation and test, or set data.validation=0 data.test=0."
)
SHUFFLE_POOL = 2048
# One rank's raw batch, the rows in the whole batch, and this rank's share of them.
Raw = tuple[Any, int, float]


def row_count(batch: Any) -> int:
    """Returns the length of the first tensor in a batch."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else 1
    items = list(batch.values()) if hasattr(batch, "values") else batch
    if isinstance(items, list | tuple) and items:
        return len(items) if isinstance(items[0], str) else row_count(items[0])
    return 1


class UserSplit(Split):
    convert: Callable[[Any], tuple[Any, Any]] = staticmethod(lambda batch: (None, None))
    """Takes the model's inputs and targets out of a raw batch, once the schema is known."""
    is_cut = False
    """Whether these rows were held out of the Dataset that also gives the training rows."""

    def raw_batches(self, plan: Plan) -> Iterator[Raw]:
        raise NotImplementedError

    def batches(self, plan: Plan) -> Iterator[Batch]:
        for raw, rows, share in self.raw_batches(plan):
            inputs, targets = self.convert(raw)
            yield Batch(inputs, targets, None, rows, float(rows), share, raw)


class _SeededBatches(Dataset[Any]):
    """A Dataset of whole batches, each made under its own seed in whichever process loads it."""

    def __init__(self, loader: DataLoader[Any], resumes_in_workers: bool) -> None:
        self.dataset: Any = loader.dataset
        self.collate_fn = loader.collate_fn
        self._checks_state = resumes_in_workers

    def __getitem__(self, job: tuple[int, Sequence[Any]]) -> Any:
        if self._checks_state and getattr(get_worker_info(), "id", None) == 0:
            # A worker changes its own copy of the Dataset, which no checkpoint has seen.
            self._checks_state, watch = False, StateWatch(self)
            batch = self[job]
            warn_of_changes(watch.changes())
            return batch
        seed, indices = job
        with isolated_randomness(seed):
            if getattr(self.dataset, "__getitems__", None):
                return self.collate_fn(self.dataset.__getitems__(indices))
            return self.collate_fn([self.dataset[index] for index in indices])


def load_indexed(
    loader: DataLoader[Any], parts: list[tuple[Sequence[Any], int, float]], plan: Plan
) -> Iterator[Raw]:
    """Loads each (indices, rows, share) from `plan.start` on, with the loader's settings."""
    jobs = [
        (batch_seed(plan, position * plan.world_size + plan.rank), parts[position][0])
        for position in range(plan.start, len(parts))
    ]
    batches = DataLoader(
        _SeededBatches(loader, resumes_in_workers=bool(plan.start and loader.num_workers)),
        batch_size=None,
        sampler=jobs,
        collate_fn=_unchanged,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory and _is_for_cuda(plan),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        generator=torch.Generator(),  # Without one, it would draw from the global generator.
    )
    for batch, (_, rows, share) in zip(batches, parts[plan.start :], strict=True):
        yield batch, rows, share


def _is_for_cuda(plan: Plan) -> bool:
    return torch.device(plan.device).type == "cuda"


def shield_workers(loader: Any) -> None:
    """Makes a loader's workers ignore Ctrl-C, and end when the run ends."""
    for part in getattr(loader, "flattened", [loader]):  # A CombinedLoader has several.
        if isinstance(part, DataLoader):
            part.worker_init_fn = functools.partial(_start_worker, part.worker_init_fn)


def _start_worker(users_start: Callable[[int], None] | None, number: int) -> None:
    # In a group of its own, a worker outlasts Ctrl-C until the run has saved.
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    die_with_parent()
    # Neither that nor torch's own watch notices a run that was killed before this point.
    run = multiprocessing.parent_process()
    if run and not is_running(run.pid):
        os._exit(1)
    if users_start:
        users_start(number)


def _unchanged(batch: Any) -> Any:
    return batch


def replayed(make: Callable[[], Iterable[Any]], plan: Plan) -> Iterator[Any]:
    """Yields an iterable's items, each under its own seed, so that a second pass repeats them."""
    with isolated_randomness(batch_seed(plan, 0)):
        items = iter(make())
    for position in itertools.count(1):
        with isolated_randomness(batch_seed(plan, position)):
            item = next(items, items)
        if item is items:
            return
        yield item


def groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while group := list(itertools.islice(iterator, size)):
        yield group


class DatasetSplit(UserSplit):
    """Some rows of a Dataset that can be indexed."""

    rows: int

    def __init__(self, dataset: Any, indices: np.ndarray[Any, Any], workers: int) -> None:
        self.loader = DataLoader(dataset, num_workers=workers)
        shield_workers(self.loader)
        self.indices, self.rows = indices, len(indices)

    def raw_batches(self, plan: Plan) -> Iterator[Raw]:
        parts = []
        for group in groups(self.indices[row_order(self.rows, plan)].tolist(), plan.batch_size):
            part, _, share = rank_part(len(group), None, plan)
            parts.append((group[part], len(group), share))
        if parts and _is_for_cuda(plan):
            self.loader.pin_memory = self._is_on_cpu
        return load_indexed(self.loader, list(parts), plan)

    @functools.cached_property
    def _is_on_cpu(self) -> bool:
        """Whether the first row is on the CPU, since only such tensors can be pinned."""
        ((row, _, _),) = load_indexed(self.loader, [(self.indices[:1].tolist(), 1, 1.0)], Plan(1))
        return all(leaf.is_cpu for leaf in tree_leaves(row) if isinstance(leaf, torch.Tensor))


class OrderWatch:
    """Checks that a stream which is divided by position comes in the same order on every pass.

    It makes no pass of its own, since that would advance the stream's state.
    """

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.only_warns = False
        """Set for a run that began in an earlier release, which must be able to go on."""
        self._first_targets: dict[int, int] = {}

    def watched(self, stream: Iterable[Any]) -> Iterator[Any]:
        rows = iter(stream)
        for number, row in enumerate(itertools.islice(rows, WATCHED_ROWS)):
            target = _digest(_target(row))
            if self._first_targets.setdefault(number, target) != target:
                if not self.only_warns:
                    raise UserError(f"data: {_ORDER_CHANGED}")
                self.warnings[:] = [f"possible leak: {_ORDER_CHANGED}"]
            yield row
        yield from rows


def _digest(target: Any) -> int:
    """Returns a checksum of a target, by way of a list, which prints faster than a tensor."""
    return zlib.crc32(repr(target.tolist() if hasattr(target, "tolist") else target).encode())


def _target(row: Any) -> Any:
    """Returns the target of a single row, whose inputs need not be tensors yet."""
    key = target_key(row) if isinstance(row, Mapping) else None
    return row[key] if key else inputs_and_targets(row)[1]


class StreamSplit(UserSplit):
    """The rows of an IterableDataset that `keeps` picks by their number."""

    rows = None

    def __init__(
        self, dataset: Iterable[Any], keeps: Callable[[int], bool], watch: OrderWatch | None = None
    ) -> None:
        self.dataset, self.keeps, self.watch = dataset, keeps, watch
        self.warnings = watch.warnings if watch else ()

    def raw_batches(self, plan: Plan) -> Iterator[Raw]:
        batches = replayed(lambda: groups(self._rows(plan), plan.batch_size), plan)
        for group in itertools.islice(batches, plan.start, None):
            part, _, share = rank_part(len(group), None, plan)
            yield default_collate(group[part]), len(group), share

    def _rows(self, plan: Plan) -> Iterator[Any]:
        stream = self.watch.watched(self.dataset) if self.watch else self.dataset
        kept = (row for number, row in enumerate(stream) if self.keeps(number))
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
