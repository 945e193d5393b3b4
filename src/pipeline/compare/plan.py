"""Decides every run's overrides, so that the optimizer is all that differs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf

from pipeline.compare.request import Arguments, Contender
from pipeline.config.compose import Composer
from pipeline.config.overrides import parse_override, quote
from pipeline.errors import UserError
from pipeline.plugin.config import Config, flatten
from pipeline.plugin.monitor import MonitorSpec
from pipeline.sweep.space import Choice, Span, dimension

OWN = "own_defaults"


@dataclass(frozen=True, eq=False)
class Entry:
    """One optimizer on one experiment."""

    label: str
    base: list[str]
    space: list[str]
    points: list[list[str]]
    config: Config
    """That of the first point."""
    set_aside: list[str]
    """The optimizer's keys that the recipe sets, and that go back to their defaults."""


@dataclass(frozen=True)
class Workload:
    name: str
    entries: list[Entry]

    @property
    def config(self) -> Config:
        return self.entries[0].config

    @property
    def test_spec(self) -> str:
        held_out = [name for name, spec in self.config.eval.items() if spec.held_out]
        return "test" if "test" in held_out else next(iter(held_out), "")

    def differences(self, entry: Entry) -> list[str]:
        """What else than the optimizer is not as in the first entry."""
        first, own = (flatten(config.as_dict()) for config in (self.config, entry.config))
        keys = [key for key in first | own if first.get(key) != own.get(key)]
        return sorted({key.partition(".")[0] for key in keys} - {"optimizer"})


def plan(composer: Composer, arguments: Arguments, trials: int) -> list[Workload]:
    workloads = []
    for recipe in [[text] for text in arguments.experiments] or [[]]:
        shared = [*recipe, *arguments.shared]
        entries = [_entry(composer, shared, c, trials) for c in arguments.contenders]
        name = parse_override(recipe[0]).value() if recipe else entries[0].config.data.name
        workloads.append(Workload(str(name), entries))
        _check_splits(workloads[-1])
    return workloads


def even_points(space: Sequence[str], count: int) -> list[list[str]]:
    """Sobol points, each moved to the middle of its own stratum in every dimension.

    No seed is involved, each optimizer gets the same layout, and an odd count holds the centre.
    """
    from scipy.stats import qmc

    if not space:
        return [[]]
    dimensions = [dimension(parse_override(text)) for text in space]
    # The first Sobol point is a corner.
    rows = qmc.Sobol(len(space), scramble=False).random_base2(count.bit_length())[1 : count + 1]
    shares = (rows.argsort(axis=0).argsort(axis=0) + 0.5) / count
    columns = [[_value(d, float(u), count) for u in shares[:, n]] for n, d in enumerate(dimensions)]
    return [list(point) for point in dict.fromkeys(zip(*columns, strict=True))]


def _value(axis: Choice | Span, share: float, count: int) -> str:
    """Rates that lie far apart get two digits, which is all that they mean."""
    text = axis.at(share)
    if isinstance(axis, Span) and axis.log and (axis.high / axis.low) ** (1 / count) > 1.25:
        return axis.override(float(f"{float(text.rpartition('=')[2]):.2g}"))
    return text


def _entry(composer: Composer, shared: list[str], contender: Contender, trials: int) -> Entry:
    latest = {parse_override(text).key_or_group: text for text in contender.overrides}
    swept = {key: text for key, text in latest.items() if parse_override(text).is_sweep_override()}
    groups = [text for key, text in latest.items() if "." not in key and key not in swept]
    base = [*shared, f"optimizer={contender.choice}", *groups]
    # A second copy of the optimizer's node, where no recipe reaches it.
    composed = composer.compose([*base, f"+optimizer@{OWN}={contender.choice}"])
    nodes: Any = [OmegaConf.to_container(composed[key]) for key in ("optimizer", OWN)]
    resets = _resets(*nodes)
    monitors = composed.get("monitor") or {}
    base += [f"~monitor.{key}" for key in monitors if _is_stopper(composer, key, monitors[key])]
    base += [text for key, text in resets.items() if key not in latest]

    def settable(text: str) -> str:
        """With a plus sign where Hydra needs one; the spec still refuses a key that it lacks."""
        key = parse_override(text).key_or_group
        is_new = key.startswith("optimizer.") and key.partition(".")[2] not in flatten(nodes[0])
        return f"++{text}" if is_new and text[0] not in "+~" else text

    base += [settable(text) for key, text in latest.items() if "." in key and key not in swept]
    try:
        declared = composer.config(base).optimizer.search_space()
        space = {f"optimizer.{key}": f"optimizer.{key}={sweep}" for key, sweep in declared.items()}
        space = {key: text for key, text in space.items() if key not in latest} | swept
        points = even_points([settable(text) for text in space.values()], trials)
        config = composer.config([*base, *points[0]])
    except UserError as error:
        raise UserError(f"{contender.label}: {error}{_scope_hint(str(error))}") from error
    base = [text for text in base if parse_override(text).key_or_group not in space]
    set_aside = [key for key in resets if key not in latest]
    return Entry(contender.label, base, list(space.values()), points, config, set_aside)


def _is_stopper(composer: Composer, key: str, node: Any) -> bool:
    monitor = node is not None and composer.registry.components["monitor"].get(
        node.get("name", key)
    )
    return bool(monitor and issubclass(monitor.spec, MonitorSpec) and monitor.spec.stops_training)


def _resets(found: dict[str, Any], own: dict[str, Any]) -> dict[str, str]:
    """Overrides that undo what a recipe wrote under `optimizer`, by key."""
    return {
        f"optimizer.{key}": f"optimizer.{key}={_spelled(own[key])}"
        if key in own
        else f"~optimizer.{key}"
        for key in found
        if key not in own or found[key] != own[key]
    }


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelled(item)}" for key, item in value.items()) + "}"
    return quote(value) if isinstance(value, str) else json.dumps(value)


def _scope_hint(message: str) -> str:
    hint = "\nAn override of optimizer.KEY is for every optimizer; write NAME.KEY for one of them."
    return hint if "unknown key" in message else ""


def _check_splits(workload: Workload) -> None:
    config = workload.config
    tuned_on = config.eval.get(config.objective.partition("/")[0])
    if tuned_on is None or (tuned_on.split == "train" and tuned_on.path is None):
        raise UserError(
            f"{workload.name}: winners are picked on validation data, and the objective is "
            f"{config.objective}. Set data.validation to a fraction or a path, keep "
            "eval=[validation,test], and use an objective such as validation/loss."
        )
    test = config.eval.get(workload.test_spec)
    if test is None or (test.path is None and config.data.test == 0):
        raise no_test_rows(workload)


def no_test_rows(workload: Workload) -> UserError:
    return UserError(
        f"{workload.name}: a verdict needs test rows, since the validation rows picked the "
        "winners. Set data.test to a fraction or a path, and keep eval=[validation,test]."
    )
