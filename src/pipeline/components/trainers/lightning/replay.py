"""Brings a user's loaders back to where they stood when a checkpoint was saved.

A resume in mid-epoch starts the epoch's loader again from the state that it started with, and
throws away the batches that were trained on already.
"""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from pipeline.components.data.custom.hidden_state import (
    GENERATORS,
    StateWatch,
    generator_state,
    part_with_own_order,
    warn_inexact,
    warn_unless_fresh_each_epoch,
)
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

MOST_RECORDED_FETCHES = 256
"""The random state takes 15 kB for each recorded fetch."""
_SAMPLERS = ("sampler", "batch_sampler")
_PARTS = (*_SAMPLERS, "dataset", "datasets", "transform", "transforms", "collate_fn")
_NOT_STATE = ("data_source", "dataset", "num_workers", "prefetch_factor", "timeout")
State = dict[str, Any]


class Replay(compat.Callback):
    """Records what each epoch's loader started from, and goes back to that on a resume."""

    def __init__(
        self, trainer: Any, saved: list[State] | None, position: int, watch: StateWatch
    ) -> None:
        """`saved` has an entry for each rank."""
        self.trainer, self._saved_by_rank = trainer, saved
        self._is_mid_epoch, self._watch = position > 0, watch
        self._epoch: State = {}
        self._as_taken: list[State] = []
        self._before_sanity_check: State | None = None
        self._before_fetch: tuple[int, State] | None = None
        self._records_every_fetch = self._wants_first_batch = False

    @property
    def _saved(self) -> State:
        return self._saved_by_rank[self.trainer.global_rank] if self._saved_by_rank else {}

    def on_fit_start(self, *_: Any) -> None:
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
        if isinstance(loader, DataLoader) and not self.trainer.reload_dataloaders_every_n_epochs:
            self._watch.add(loader)
        if self.trainer.training and self.trainer.current_epoch == 0:
            saved = self._saved.get("as_taken", [])
            if len(saved) > len(self._as_taken):
                _load_state([loader], saved[len(self._as_taken)])
            self._as_taken.append(_state([loader]))

    def on_sanity_check_start(self, *_: Any) -> None:
        self._before_sanity_check = get_random_state()

    def on_train_start(self, *_: Any) -> None:
        if not self._saved:
            return
        if self._saved.get("had_validation_loaders"):
            compat.make_validation_loaders(self.trainer)
        warn_unless_fresh_each_epoch(self._all_loaders())
        if self.trainer.reload_dataloaders_every_n_epochs:
            warn_inexact("the loaders are made anew now, and may be other ones than it had")
        if not self._is_mid_epoch:
            _load_state(self._all_loaders(), self._saved["now"])
            self._saved_by_rank = None

    def on_train_epoch_start(self, *_: Any) -> None:
        """Sets the random state, so that hooks which a resume repeats draw the same numbers."""
        before_hooks = self._saved.get("epoch", {}).get("before_hooks")
        if before_hooks:
            set_random_state(before_hooks)
        self._epoch = {"before_hooks": get_random_state()}

    def begin_pass(self, start: Callable[[], None]) -> None:
        """Records or replays an epoch's start. `start` makes the loader's iterator."""
        loaders = compat.training_loaders(self.trainer)
        is_plain = len(loaders) == 1 and type(loaders[0]) is DataLoader
        self._records_every_fetch = not is_plain or part_with_own_order(loaders[0]) is not None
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

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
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

    def state_by_rank(self) -> list[State]:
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
            warn_inexact("the loader draws at random for each batch, and may choose rows that way")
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
                warn_inexact("the loader now has fewer batches than were trained on in this epoch")
                break
            if expected and fingerprint([], [batch]) != expected:
                warn_inexact("the loader now begins this epoch with another batch than it did")
            expected = None
        _load_state(self._all_loaders(), saved["now"])


def from_format_2(order: State, split: LoaderSplit, position: int) -> list[State]:
    """Converts the generator states that format 2 saved into the state of a Replay."""
    if not split.is_indexed:
        warn_inexact("the release that began the run read this kind of loader in another order")
    loaders = list(getattr(split.loader, "flattened", [split.loader]))

    def with_generators(states: list[torch.Tensor]) -> State:
        split.set_generator_states(states)
        return {path: value for path, value in _state(loaders).items() if torch.is_tensor(value)}

    epoch = {"before_iterator": order["random"], "loaders": with_generators(order["generators"])}
    epoch |= {"fetches": {}, "is_whole": True, "is_begun": True}
    reads_ahead = not all(map(compat.has_length, loaders))
    now = with_generators(order["now"])
    return [{"epoch": epoch, "fetched": position + reads_ahead, "now": now}]


def _hooks_see_loaded_batches(trainer: Any) -> bool:
    """Whether a batch reaches `on_train_batch_start` with the values that the loader gave it."""
    owners = (trainer.lightning_module, trainer.datamodule)
    has_hooks = any(compat.overrides(owner, hook) for owner in owners for hook in BATCH_HOOKS)
    return not has_hooks and trainer.precision != "bf16-true"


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
        is_state = isinstance(value, GENERATORS) or type(value) in (int, float)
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
        if isinstance(value, GENERATORS):
            state[path] = generator_state(value)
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
