"""Finds state in a user's data that a checkpoint does not hold, so that a resume can say so.

A Dataset is compared with itself: a checkpoint lists what has changed in it since training began,
and a resume warns of whatever on that list it has not brought back.
"""

import io
import itertools
import random
import types
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from pipeline.core.compat.lightning import is_instance
from pipeline.core.console import warn

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# These samplers draw an epoch's whole order at once, by the time of its first batch.
_TORCH_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)
# A Dataset may hold millions of rows, so only the start of each container and array is read.
FIRST_ITEMS = 64
MOST_VALUES = 10_000
# Objects of these packages fill caches as they are read, which changes no row.
_CACHING_PACKAGES = ("h5py", "logging", "omegaconf", "pandas", "pathlib", "PIL")
_ITERATOR = "iterator"


class StateWatch:
    """Notices what changes in the Datasets and collate functions of some loaders."""

    def __init__(self, *loaders: Any) -> None:
        self._watched: dict[int, tuple[Any, set[str]]] = {}
        for loader in loaders:
            self.add(loader)

    def add(self, loader: Any) -> None:
        if id(loader) not in self._watched:
            self._watched[id(loader)] = loader, set(_describe(loader))

    def changes(self) -> list[str]:
        """Returns the values that have changed, and all iterators, whose position is unknown."""
        return [
            value
            for loader, first in self._watched.values()
            for value in _describe(loader)
            if value not in first or value.endswith(_ITERATOR)
        ]

    def warn_if_lost(self, changes: Collection[str]) -> None:
        """Warns unless the data is back in the state that `changes` recorded."""
        now = {value for loader, _ in self._watched.values() for value in _describe(loader)}
        warn_of_changes([v for v in changes if v not in now or v.endswith(_ITERATOR)])


def warn_of_changes(changes: list[str]) -> None:
    if changes:
        name = changes[0].rpartition(" ")[0]
        warn_inexact(f"{name} changes in training, and the checkpoint does not hold it")


def warn_inexact(reason: str) -> None:
    warn(f"this resume may differ from an unbroken run: {reason}.")


def warn_unless_fresh_each_epoch(loaders: list[Any]) -> None:
    """Warns on a resume, unless each loader is known to start afresh in every epoch."""
    if any(getattr(loader, "persistent_workers", False) for loader in loaders):
        warn_inexact("persistent workers keep a state that cannot be saved")
    parts = [part for part in map(part_with_own_order, loaders) if part is not None]
    if parts:
        warn_inexact(
            f"if {type(parts[0]).__name__} carries its position from one epoch to the next, "
            "that position is lost"
        )


def part_with_own_order(loader: Any) -> Any:
    """Returns the loader, Dataset or sampler that orders the rows in place of torch, if any."""
    if getattr(type(loader), "__iter__", None) is not torch_data.DataLoader.__iter__:
        return loader
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return loader.dataset
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is torch_data.BatchSampler:
        sampler = sampler.sampler
    return None if type(sampler) in _TORCH_SAMPLERS else sampler


def generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def _describe(loader: Any) -> Iterator[str]:
    """Yields `Class.attribute CHECKSUM` for each value in a loader's data, outermost first."""
    parts = [getattr(loader, name, None) for name in ("dataset", "collate_fn")]
    waiting: deque[tuple[str, tuple[int, ...], Any]] = deque(
        (type(part).__name__, (), part) for part in parts
    )
    seen: dict[int, Any] = {}
    for _ in range(MOST_VALUES):
        if not waiting:
            return
        name, place, value = waiting.popleft()
        content = _content(value)
        if content is not None:
            yield f"{name} {zlib.crc32(repr((place, content)).encode())}"
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            yield f"{name} {_ITERATOR}"
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, dict | list | tuple | deque):
            items = value.values() if isinstance(value, dict) else value
            first = enumerate(itertools.islice(items, FIRST_ITEMS))
            waiting.extend((name, (*place, number), item) for number, item in first)
        owner = type(value).__name__
        waiting.extend((f"{owner}.{key}", place, item) for key, item in _attributes(value).items())


def _content(value: Any) -> Any:
    """Returns a plain value, a container's length or an array's start, and None for an object."""
    if isinstance(value, int | float | np.generic):
        return value
    if isinstance(value, str | bytes):
        return len(value), value[:FIRST_ITEMS]
    if isinstance(value, dict | list | tuple | deque | set):
        return len(value)
    if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
        state = generator_state(value)
        return state.numpy().tobytes() if torch.is_tensor(state) else state
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
    if is_dense or isinstance(value, np.ndarray):
        side = round(FIRST_ITEMS ** (1 / max(value.ndim, 1)))
        return value.shape, value[(slice(side),) * value.ndim].tolist()
    return None


def _attributes(value: Any) -> dict[str, Any]:
    # Lightning's objects have checkpoint hooks of their own.
    is_lightnings = is_instance(value, "LightningModule", "LightningDataModule", "Trainer")
    is_cache = str(type(value).__module__).partition(".")[0] in _CACHING_PACKAGES
    if is_lightnings or is_cache or isinstance(value, type | types.ModuleType):
        return {}
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return slots | dict(getattr(value, "__dict__", {}))
