"""Carries an optimizer's state and a schedule's position over to a fork with other settings.

A saved state holds the old settings beside what was learnt, and loading it would bring them back.
So the optimizer is built under both configs: whatever differs between the two is a setting.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from pipeline.components.optim.combined import Adopted, Combined
from pipeline.components.optim.rule import RuleOptimizer
from pipeline.components.optim.schedules import Schedule, WarmPlateau, after_update

State = dict[str, Any]
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
# Besides the rate, cyclic schedulers move the momentum.
_SCHEDULED = ("lr", "momentum", "betas")


def carried_state(saved: State, old: Optimizer, new: Optimizer, keeps_cuts: bool) -> State:
    """Returns the state for `new`, given what `old` saved. Both have just been built.

    With `keeps_cuts`, a new rate is cut by as much as a plateau schedule had cut the old one.
    Raises ValueError if the two optimizers keep their state in different forms.
    """
    as_built = copy.deepcopy(old.state_dict())
    old.load_state_dict(saved)  # This also converts the states of earlier formats.
    sources = list(_sources(old, old.state_dict(), as_built))
    if _members(old) != _members(new):
        raise ValueError("it would train other parameters")

    def carried(part: Optimizer) -> State:
        if isinstance(part, Combined):
            return {"parts": [carried(each) for each in part.parts]}
        members = _members(part)
        own = [source for source in sources if _members(source.optimizer) & members]
        if any(_kind(source.optimizer) is not _kind(part) for source in own):
            raise ValueError("a parameter would go to another kind of optimizer")
        if len(own) == 1 and _members(own[0].optimizer) == members:
            groups, learnt, first = _group_ids(own[0].optimizer), own[0].saved, own[0].as_built
        else:
            groups, learnt, first = _gathered(own, part)
        merged: State = _Merge(groups, part, keeps_cuts).of(learnt, first, part.state_dict())
        return merged

    return carried(new)


class _Source(NamedTuple):
    """One of the optimizers that trained the parent, with its state now and as it was built."""

    optimizer: Optimizer
    saved: State
    as_built: State


def _sources(optimizer: Optimizer, saved: State, as_built: State) -> Iterator[_Source]:
    if isinstance(optimizer, Combined):
        for each in zip(optimizer.parts, saved["parts"], as_built["parts"], strict=True):
            yield from _sources(*each)
    else:
        yield _Source(optimizer, saved, as_built)


def _gathered(sources: list[_Source], new: Optimizer) -> tuple[list[list[int]], State, State]:
    """Joins the sources' groups and states, as if one optimizer had held the parameters of `new`.

    A group with a setting of its own has an optimizer of its own, so a fork may split or join them.
    """
    for state in (new.state_dict(), *(source.saved for source in sources)):
        is_plain = set(state) == {"state", "param_groups"}
        if not (is_plain and all(isinstance(key, int) for key in state["state"])):
            raise ValueError("it is not kept by parameter, so it cannot be divided among groups")
    places = _places(new.state_dict(), _group_ids(new))
    groups: list[list[int]] = []
    saved: State = {"state": {}, "param_groups": []}
    as_built: State = {"state": {}, "param_groups": []}
    for source in sources:
        for place, params in enumerate(_group_ids(source.optimizer)):
            keys = zip(params, source.saved["param_groups"][place]["params"], strict=True)
            numbers = {key: places[param][1] for param, key in keys if param in places}
            groups.append([param for param in params if param in places])
            for theirs, ours in ((source.saved, saved), (source.as_built, as_built)):
                group = theirs["param_groups"][place] | {"params": list(numbers.values())}
                # Two optimizers must not share a tensor that each changes in place.
                ours["param_groups"].append(copy.deepcopy(group))
                ours["state"] |= {numbers[k]: v for k, v in theirs["state"].items() if k in numbers}
    return groups, saved, as_built


def _group_ids(optimizer: Optimizer) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def _members(optimizer: Optimizer) -> set[int]:
    return {param for group in _group_ids(optimizer) for param in group}


def _kind(optimizer: Optimizer) -> type:
    if isinstance(optimizer, RuleOptimizer):
        return type(optimizer.rule)
    return type(optimizer.inner if isinstance(optimizer, Adopted) else optimizer)


def cut_rate(saved: Any, old: Any, new: Any) -> Any:
    """Returns the rate `new`, lowered as much as `old` was lowered to `saved`."""
    if old == new:
        return saved
    return new * (saved / old) if old else new


class _Merge:
    """Merges three states: the saved one, and those of the old and the new optimizer as built."""

    def __init__(self, old_groups: list[list[int]], new: Optimizer, keeps_cuts: bool) -> None:
        self._keeps_cuts = keeps_cuts
        self._old_groups, self._new_groups = old_groups, _group_ids(new)

    def of(self, saved: Any, old: Any, new: Any) -> Any:
        """Returns `saved`, with the values of `new` wherever those differ from `old`."""
        if isinstance(new, list) and new and isinstance(new[0], dict):
            return [self.of(*each) for each in zip(saved, old, new, strict=True)]
        if not all(isinstance(each, dict) for each in (saved, old, new)):
            return saved if _are_equal(old, new) else new
        merged = {key: value for key, value in saved.items() if key in new or key not in old}
        grouped = self._by_group(saved, old, new) if {"param_groups", "state"} <= set(new) else {}
        for key in new.keys() - grouped.keys():
            if key not in old or key not in saved:
                merged[key] = new[key]
            elif key == "lr" and self._keeps_cuts:
                merged[key] = cut_rate(saved[key], old[key], new[key])
            else:
                merged[key] = self.of(saved[key], old[key], new[key])
        return merged | grouped

    def _by_group(self, saved: State, old: State, new: State) -> State:
        """Merges the groups. Each parameter keeps its state, even if it is in another group now."""
        sources, numbers = {}, {}
        if self._old_groups != self._new_groups:
            before, now = _places(old, self._old_groups), _places(new, self._new_groups)
            sources = {now[param][0]: before[param][0] for param in now}
            numbers = {before[param][1]: now[param][1] for param in now}
        groups = []
        for place, group in enumerate(new["param_groups"]):
            source = sources.get(place, place)
            groups.append(
                self.of(saved["param_groups"][source], old["param_groups"][source], group)
            )
        state = dict(new["state"])
        for key, learnt in saved["state"].items():
            number = numbers.get(key, key)
            # A new setting, such as a momentum above zero, may bring a new kind of state.
            state[number] = state.get(number, {}) | learnt if isinstance(learnt, dict) else learnt
        return {"param_groups": groups, "state": state}


def _places(state: State, groups: list[list[int]]) -> dict[int, tuple[int, Any]]:
    """Returns each parameter's group, and its number in the state."""
    pairs = enumerate(zip(groups, state["param_groups"], strict=True))
    return {
        param: (place, number)
        for place, (params, group) in pairs
        for param, number in zip(params, group["params"], strict=True)
    }


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first, second)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return bool(first == second)


def plateau_progress(scheduler: State | None) -> State | None:
    """Returns what a plateau scheduler has seen, from its saved state. None for any other kind."""
    state = (scheduler or {}).get("plateau", scheduler or {})
    if "num_bad_epochs" not in state:
        return None
    return {key: state[key] for key in _PLATEAU_PROGRESS}


def scheduled_settings(optimizer: Optimizer) -> list[State]:
    """Returns the settings of each group that a scheduler may change."""
    groups = optimizer.param_groups
    return [{key: copy.copy(group[key]) for key in _SCHEDULED if key in group} for group in groups]


def rescheduled(
    optimizer: Optimizer,
    unscheduled: Sequence[State],
    build: Callable[[], LRScheduler | None],
    step: int,
    plateau: State | None,
) -> LRScheduler | None:
    """Returns a new scheduler that stands at `step`. Call it once the optimizer's state is loaded.

    `unscheduled` is from `scheduled_settings`, before any scheduler was built. `plateau` is from
    `plateau_progress`, if the earlier plateau schedule goes on.
    """
    loaded = scheduled_settings(optimizer)
    for group, settings in zip(optimizer.param_groups, unscheduled, strict=False):
        group.update(settings)
        group.pop("initial_lr", None)
        group.pop("configured_lr", None)
    scheduler = build()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of steps that follow no update.
        if isinstance(scheduler, Schedule):
            scheduler.load_state_dict({"updates": step})
        elif scheduler is not None:
            for _ in range(step):
                after_update(scheduler)
    if plateau and plateau["last_epoch"] and isinstance(scheduler, ReduceLROnPlateau):
        vars(scheduler.inner if isinstance(scheduler, WarmPlateau) else scheduler).update(plateau)
        for group, settings in zip(optimizer.param_groups, loaded, strict=True):
            group["lr"] = settings["lr"]
    return scheduler
