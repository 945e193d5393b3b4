"""Brings a user's loaders back to where they stood when a checkpoint was saved.

A resume in mid-epoch starts the epoch's loader again from the state that it started with, and
throws away the batches that were trained on already.
"""

import copy
import io
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from pipeline.components.data.custom.load import BATCH_HOOKS, fingerprint
from pipeline.components.data.custom.loaders import LoaderSplit
from pipeline.components.data.custom.splits import shield_workers
from pipeline.components.data.randomness import (
    get_random_state,
    isolated_randomness,
    set_random_state,
)
from pipeline.components.trainers.ranks import Ranks
from pipeline.core.compat import lightning as compat
from pipeline.core.console import warn

MOST_RECORDED_FETCHES = 256
"""The random state takes 15 kB for each recorded fetch."""
# These samplers draw an epoch's whole order at once, by the time of its first batch.
_SETTLED_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)
_SAMPLERS = ("sampler", "batch_sampler")
_PARTS = (*_SAMPLERS, "dataset", "datasets", "transform", "transforms", "collate_fn")
_NOT_STATE = ("data_source", "dataset", "num_workers", "prefetch_factor", "timeout")
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
State = dict[str, Any]


class Replay:
    """Records what each epoch's loader started from, and goes back to that on a resume."""

    def __init__(self, trainer: Any, saved: list[State] | None) -> None:
        """`saved` has an entry for each rank."""
        self.trainer, self._saved_by_rank = trainer, saved
        self._epoch: State = {}
        self._as_taken: list[State] = []
        self._before_sanity_check: State | None = None
        self._before_fetch: tuple[int, State] | None = None
        self._records_every_fetch = self._wants_first_batch = False
        self._ranks: Ranks | None = None

    @property
    def _saved(self) -> State:
        return self._saved_by_rank[self.trainer.global_rank] if self._saved_by_rank else {}

    def on_fit_start(self) -> None:
        """Makes the validation loaders from the random state that the sanity check once had."""
        self._ranks = Ranks(self.trainer.world_size > 1)
        self._before_sanity_check = self._saved.get("before_sanity_check")
        if self._before_sanity_check:
            with isolated_randomness(0):
                set_random_state(self._before_sanity_check)
                compat.make_validation_loaders(self.trainer)

    def on_loader_taken(self, loader: Any) -> None:
        """Saves or restores a loader's state, just before the first epoch's workers copy it."""
        shield_workers(loader)
        if self.trainer.training and self.trainer.current_epoch == 0:
            saved = self._saved.get("as_taken", [])
            if len(saved) > len(self._as_taken):
                _load_state([loader], saved[len(self._as_taken)])
            self._as_taken.append(_state([loader]))

    def on_sanity_check_start(self) -> None:
        self._before_sanity_check = get_random_state()

    def on_train_start(self, mid_epoch: bool) -> None:
        if not self._saved:
            return
        if self._saved.get("had_validation_loaders"):
            compat.make_validation_loaders(self.trainer)
        warn_if_state_is_hidden(self._all_loaders())
        if self.trainer.reload_dataloaders_every_n_epochs:
            _warn_inexact("the loaders are made anew now, and may be other ones than it had")
        if not mid_epoch:
            _load_state(self._all_loaders(), self._saved["now"])
            self._saved_by_rank = None

    def on_epoch_start(self) -> None:
        """Sets the random state, so that hooks which a resume repeats draw the same numbers."""
        before_hooks = self._saved.get("epoch", {}).get("before_hooks")
        if before_hooks:
            set_random_state(before_hooks)
        self._epoch = {"before_hooks": get_random_state()}

    def begin_pass(self, start: Callable[[], None]) -> None:
        """Records or replays an epoch's start. `start` makes the loader's iterator."""
        loaders = compat.training_loaders(self.trainer)
        self._records_every_fetch = not _order_is_settled_at_once(loaders)
        if self._saved:
            self._replay(start)
            return
        # Lightning made the first epoch's iterator while it started up, and so it will on a resume.
        before_iterator = get_random_state() if self.trainer.current_epoch else None
        self._epoch |= {"before_iterator": before_iterator, "loaders": _state(loaders)}
        self._epoch |= {"fetches": {}, "is_whole": True, "is_begun": False}
        self._wants_first_batch = _hooks_see_loaded_batches(self.trainer)
        start()

    def before_fetch(self) -> None:
        is_wanted = self._records_every_fetch or not self._epoch["is_begun"]
        if is_wanted and self._epoch["is_whole"]:
            self._before_fetch = compat.batches_fetched(self.trainer), get_random_state()
        self._epoch["is_begun"] = True

    def after_fetch(self, batch: Any) -> None:
        """Keeps a digest of the first batch, and the random state before a fetch that drew."""
        if self._wants_first_batch and not isinstance(batch, Iterator):
            self._epoch["first_batch"] = fingerprint([], [batch])
        self._wants_first_batch = False
        recorded, self._before_fetch = self._before_fetch, None
        if recorded is None or _are_equal(recorded[1], get_random_state()):
            return
        fetches = self._epoch["fetches"]
        self._epoch["is_whole"] = len(fetches) < MOST_RECORDED_FETCHES
        fetches[recorded[0]] = recorded[1]

    def state(self) -> list[State]:
        assert self._ranks
        own = {
            "epoch": self._epoch | {"fetches": dict(self._epoch.get("fetches", {}))},
            "as_taken": self._as_taken if self.trainer.current_epoch == 0 else [],
            "fetched": compat.batches_fetched(self.trainer),
            "now": _state(self._all_loaders()),
            "before_sanity_check": self._before_sanity_check,
            "had_validation_loaders": bool(compat.validation_loaders(self.trainer)),
        }
        return self._ranks.gather(own)

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Restores the loaders' state after an extra pass that Lightning alone would not make."""
        before = _state(self._all_loaders())
        try:
            yield
        finally:
            _load_state(self._all_loaders(), before)

    def _all_loaders(self) -> list[Any]:
        return [*compat.training_loaders(self.trainer), *compat.validation_loaders(self.trainer)]

    def _replay(self, start: Callable[[], None]) -> None:
        saved, trainer = self._saved, self.trainer
        self._saved_by_rank = None
        epoch = self._epoch = saved["epoch"]
        if not epoch["is_whole"]:
            _warn_inexact("the loader draws at random for each batch, and may choose rows that way")
        _load_state(compat.training_loaders(trainer), epoch["loaders"])
        if epoch["before_iterator"]:
            set_random_state(epoch["before_iterator"])
            if trainer.current_epoch == 0:  # Only format 2 made the first iterator this late.
                compat.restart_training_loaders(trainer)
        start()
        expected = epoch.get("first_batch")
        while compat.batches_fetched(trainer) < saved["fetched"]:
            before = epoch["fetches"].get(compat.batches_fetched(trainer))
            if before:
                set_random_state(before)
            batch = compat.fetch_batch(trainer)
            if batch is None:
                _warn_inexact("the loader now has fewer batches than were trained on in this epoch")
                break
            if expected and fingerprint([], [batch]) != expected:
                _warn_inexact("the loader now begins this epoch with another batch than it did")
            expected = None
        _load_state(self._all_loaders(), saved["now"])


def from_format_2(order: State, split: LoaderSplit, position: int) -> list[State]:
    """Converts the generator states that format 2 saved into the state of a Replay."""
    if not split.is_indexed:
        _warn_inexact("the release that began the run read this kind of loader in another order")
    loaders = list(getattr(split.loader, "flattened", [split.loader]))

    def with_generators(states: list[torch.Tensor]) -> State:
        split.set_generator_states(states)
        return {path: value for path, value in _state(loaders).items() if torch.is_tensor(value)}

    epoch = {"before_iterator": order["random"], "loaders": with_generators(order["generators"])}
    epoch |= {"fetches": {}, "is_whole": True, "is_begun": True}
    reads_ahead = not all(map(compat.has_length, loaders))
    now = with_generators(order["now"])
    return [{"epoch": epoch, "fetched": position + reads_ahead, "now": now}]


def warn_if_state_is_hidden(loaders: list[Any]) -> None:
    """Warns on a resume, unless each loader is known to start afresh in every epoch."""
    if any(getattr(loader, "persistent_workers", False) for loader in loaders):
        _warn_inexact("persistent workers keep a state that cannot be saved")
    parts = [part for part in map(_part_with_own_iterator, loaders) if part is not None]
    if parts:
        _warn_inexact(
            f"if {type(parts[0]).__name__} carries its position from one epoch to the next, "
            "that position is lost"
        )


def _part_with_own_iterator(loader: Any) -> Any:
    """Returns the loader, sampler or Dataset that iterates by other code than torch's, if any."""
    if getattr(type(loader), "__iter__", None) is not torch_data.DataLoader.__iter__:
        return loader
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return loader.dataset
    sampler = _row_sampler(loader)
    if type(sampler) not in _SETTLED_SAMPLERS:
        return sampler
    return _iterator_holder(loader.dataset)


def _iterator_holder(dataset: Any) -> Any:
    """Returns the Dataset, or one within it, that holds an iterator other than an open file."""
    if isinstance(dataset, torch_data.Subset):
        return _iterator_holder(dataset.dataset)
    if isinstance(dataset, torch_data.ConcatDataset):
        holders = map(_iterator_holder, dataset.datasets)
        return next((holder for holder in holders if holder is not None), None)
    for value in getattr(dataset, "__dict__", {}).values():
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return dataset
    return None


def _warn_inexact(reason: str) -> None:
    warn(f"this resume may differ from an unbroken run: {reason}.")


def _hooks_see_loaded_batches(trainer: Any) -> bool:
    """Whether a batch reaches `on_train_batch_start` with the values that the loader gave it."""
    owners = (trainer.lightning_module, trainer.datamodule)
    has_hooks = any(compat.overrides(owner, hook) for owner in owners for hook in BATCH_HOOKS)
    return not has_hooks and trainer.precision != "bf16-true"


def _order_is_settled_at_once(loaders: list[Any]) -> bool:
    if len(loaders) > 1 or type(loaders[0]) is not torch_data.DataLoader:
        return False
    return type(_row_sampler(loaders[0])) in _SETTLED_SAMPLERS


def _row_sampler(loader: Any) -> Any:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return sampler.sampler if type(sampler) is torch_data.BatchSampler else sampler


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_are_equal(first[k], second[k]) for k in first)
    if isinstance(first, tuple):
        return all(map(_are_equal, first, second))
    return torch.equal(first, second) if torch.is_tensor(first) else bool(first == second)


def _attributes(part: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any, str]]:
    """Yields the path, the holder and the name of each attribute that is a loader's state.

    These are the generators and numbers in all its parts, and lists of numbers in a sampler.
    """
    if id(part) in seen:
        return
    seen.add(id(part))
    is_sampler = path.endswith(_SAMPLERS)
    for name, value in list(getattr(part, "__dict__", {}).items()):
        is_state = isinstance(value, _GENERATORS) or type(value) in (int, float)
        if (is_state or (is_sampler and _is_list_of_numbers(value))) and name not in _NOT_STATE:
            if not isinstance(value, random.SystemRandom):  # It has no state to save.
                yield f"{path}.{name}", part, name
        elif name in ("datasets", "transforms") and isinstance(value, list | tuple):
            for index, member in enumerate(value):
                yield from _attributes(member, f"{path}.{name}.{index}", seen)
        elif name in _PARTS:
            yield from _attributes(value, f"{path}.{name}", seen)


def _is_list_of_numbers(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "biuf"
    if isinstance(value, torch.Tensor):
        return value.ndim == 1 and not value.requires_grad
    return type(value) is list and all(isinstance(item, int | float | np.number) for item in value)


def _all_attributes(loaders: list[Any]) -> Iterator[tuple[str, Any, str]]:
    for index, loader in enumerate(loaders):
        yield from _attributes(loader, str(index), set())


def _state(loaders: list[Any]) -> State:
    state: State = {}
    for path, holder, name in _all_attributes(loaders):
        value = vars(holder)[name]
        if isinstance(value, torch.Generator):
            state[path] = value.get_state()
        elif isinstance(value, random.Random):
            state[path] = value.getstate()
        elif isinstance(value, np.random.Generator):
            state[path] = value.bit_generator.state
        elif isinstance(value, np.random.RandomState):
            state[path] = value.get_state(legacy=False)
        else:
            state[path] = value.clone() if torch.is_tensor(value) else copy.copy(value)
    return state


def _load_state(loaders: list[Any], state: State) -> None:
    """Restores the state in place where it can, since the module may hold the same objects."""
    for path, holder, name in _all_attributes(loaders):
        if path not in state:
            continue
        value, saved = vars(holder)[name], state[path]
        if isinstance(value, torch.Generator | np.random.RandomState):
            value.set_state(saved)
        elif isinstance(value, random.Random):
            value.setstate(saved)
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = saved
        elif type(value) is not type(saved) or np.ndim(saved) == 0 or len(value) != len(saved):
            vars(holder)[name] = copy.deepcopy(saved)
        elif not np.array_equal(value, saved):  # An unchanged one may be read-only.
            value[:] = saved
