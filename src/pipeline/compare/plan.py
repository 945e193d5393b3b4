"""Decides every run's overrides, so that the optimizer is all that differs."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf
from pydantic import ValidationError

from pipeline.compare.request import BUDGETS, Arguments, Contender
from pipeline.compare.tuning import RATE, Point, Space
from pipeline.core.config.compose import Composer
from pipeline.core.config.faster_trainer import find_faster_trainer
from pipeline.core.config.overrides import merge_lists, override_key, parse_override, quote
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config, flatten
from pipeline.core.plugin.monitor import MonitorSpec
from pipeline.sweep.space import choices

_OWN_DEFAULTS = "own_defaults"


@dataclass(frozen=True)
class OptimizerPlan:
    """The settings and the search space of one optimizer on one experiment."""

    label: str
    workload: str
    base: list[str]
    space: Space
    config: Config
    """The config at the middle of the space."""
    set_aside: list[str]
    """The optimizer's keys that the recipe sets, and that go back to their defaults."""

    def overrides(self, point: Point) -> list[str]:
        texts = [*(t for t in self.base if not t.startswith("seed=")), *point.overrides]
        data = self.config.data
        folds = getattr(data, "folds", None)
        if folds and getattr(data, "fold", None) is None:
            texts.append(f"data.fold={point.seed % folds}")  # Folds are repeats, as seeds are.
        return [*texts, f"seed={point.seed}"]

    def accepts_rate(self, position: float) -> bool:
        spec = self.config.optimizer
        try:
            type(spec).model_validate(spec.model_dump() | {"lr": self.space.rate_at(position)})
        except ValidationError as error:
            return not any(problem["loc"] == ("lr",) for problem in error.errors())
        return True


@dataclass(frozen=True)
class Workload:
    """One experiment of a comparison, with an entry for each optimizer."""

    name: str
    entries: list[OptimizerPlan]

    @property
    def config(self) -> Config:
        return self.entries[0].config

    @property
    def test_spec(self) -> str:
        held_out = [name for name, spec in self.config.eval.items() if spec.held_out]
        return "test" if "test" in held_out else next(iter(held_out), "")

    @property
    def curve_spec(self) -> str:
        """The objective's eval spec, or one that scores the same rows more often."""
        specs, own = self.config.eval, self.config.objective.partition("/")[0]
        rows = {name: (spec.split, spec.path, spec.sample_1_of_n) for name, spec in specs.items()}
        steps = {
            n: s.every_n_steps for n, s in specs.items() if s.every_n_steps and rows[n] == rows[own]
        }
        return min(steps, key=steps.__getitem__) if own in steps else own

    @property
    def is_stacked(self) -> bool:
        return self.config.trainer.stack_size > 1

    @property
    def budget(self) -> str:
        limits = {"steps": self.config.trainer.max_steps, "epochs": self.config.trainer.epoch_limit}
        return " or ".join(f"{count:,} {unit}" for unit, count in limits.items() if count)

    def differences(self, entry: OptimizerPlan, against: str = "") -> list[str]:
        """Returns the config groups, besides the optimizer and its modifiers, that differ from
        those of the entry labelled `against`, or else of the first."""
        base = next((e.config for e in self.entries if e.label == against), self.config)
        one, other = (flatten(config.as_dict()) for config in (base, entry.config))
        keys = [key for key in one | other if one.get(key) != other.get(key)]
        return sorted({key.partition(".")[0] for key in keys} - {"optimizer", "modifier"})


def plan(
    composer: Composer,
    arguments: Arguments,
    suite: Mapping[str, list[str]],
    *,
    may_change_trainer: bool = True,
    checks_settings: bool = True,
    suite_sets_optimizers: bool = True,
) -> list[Workload]:
    recipes = [*suite.items(), *((t.partition("=")[2], [t]) for t in arguments.experiments)]
    workloads = []
    for name, recipe in recipes or [("", [])]:
        for_all = [text for text in recipe if suite_sets_optimizers and _is_of_optimizer(text)]
        others = [text for text in recipe if text not in for_all]
        contenders = [replace(c, overrides=[*for_all, *c.overrides]) for c in arguments.contenders]
        for budget, shared in _by_budget(name, [*others, *arguments.shared]):
            entries = [_entry(composer, shared, contender) for contender in contenders]
            title = f"{name or entries[0].config.data.name}{budget}"
            if may_change_trainer:
                entries = _with_faster_trainer(composer, entries, checks_settings)
            workloads.append(Workload(title, [replace(e, workload=title) for e in entries]))
            _check_splits(workloads[-1])
    if len({workload.name for workload in workloads}) < len(workloads):
        raise UserError("An experiment has the name of one of the suite's workloads. Rename one.")
    return workloads


def _is_of_optimizer(text: str) -> bool:
    return bool(parse_override(text).key_or_group.startswith("optimizer."))


def _by_budget(name: str, texts: list[str]) -> list[tuple[str, list[str]]]:
    """Returns each budget's suffix for the workload's name, and its overrides."""
    latest = {override.key_or_group: override for override in map(parse_override, texts)}
    swept = {key: override for key, override in latest.items() if override.is_sweep_override()}
    if others := [key for key in swept if key not in BUDGETS]:
        raise UserError(f"{name}: {others[0]} has several values. Write a workload for each.")
    fixed = [text for text in texts if not _is_replaced(parse_override(text), latest)]
    axes = [
        [(f", {text.partition('=')[2]} {BUDGETS[key]}", text) for text in dict.fromkeys(choices(o))]
        for key, o in swept.items()
    ]
    return [
        ("".join(words for words, _ in budget), [*fixed, *(text for _, text in budget)])
        for budget in itertools.product(*axes)
    ]


def _is_replaced(override: Override, latest: Mapping[str, Override]) -> bool:
    last = latest[override.key_or_group]
    is_budget = override.key_or_group in BUDGETS
    return is_budget and (last.is_sweep_override() or override.input_line != last.input_line)


def _with_faster_trainer(
    composer: Composer, entries: list[OptimizerPlan], checks_settings: bool
) -> list[OptimizerPlan]:
    """Switches to a trainer that can replace the default one, unless the user chose one."""

    def compose_with(choice: str) -> list[Config]:
        return [composer.config([*e.base, choice, *e.space.centre(0).overrides]) for e in entries]

    configs = [entry.config for entry in entries]
    found = find_faster_trainer(configs, compose_with, checks_settings=checks_settings)
    if found is None:
        return entries
    return [
        replace(entry, base=[*entry.base, f"trainer={found[0]}"], config=config)
        for entry, config in zip(entries, found[1], strict=True)
    ]


def _entry(composer: Composer, shared: list[str], contender: Contender) -> OptimizerPlan:
    latest = {parse_override(text).key_or_group: text for text in contender.overrides}
    swept = {key: text for key, text in latest.items() if parse_override(text).is_sweep_override()}
    groups = [text for key, text in latest.items() if "." not in key and key not in swept]
    base = [*shared, f"optimizer={contender.choice}", *groups]
    base += [f"+modifier={name}" for name in contender.modifiers]
    if "modifier" in map(override_key, base):
        base = merge_lists(base)
    try:
        # A second copy of the optimizer's node, which no recipe reaches, shows its own defaults.
        composed = composer.compose([*base, f"+optimizer@{_OWN_DEFAULTS}={contender.choice}"])
    except UserError:
        composer.compose(base)  # This raises the user's mistake without naming that copy.
        raise
    nodes: Any = [OmegaConf.to_container(composed[key]) for key in ("optimizer", _OWN_DEFAULTS)]
    resets = _resets(*nodes)
    monitors = composed.get("monitor") or {}
    base += [f"~monitor.{key}" for key in monitors if _stops_training(composer, key, monitors[key])]
    base += [text for key, text in resets.items() if key not in latest]

    def settable(text: str) -> str:
        """Adds the plus signs that Hydra needs for a new key. The spec still checks the key."""
        key = parse_override(text).key_or_group
        is_new = key.startswith("optimizer.") and key.partition(".")[2] not in flatten(nodes[0])
        return f"++{text}" if is_new and text[0] not in "+~" else text

    base += [settable(text) for key, text in latest.items() if "." in key and key not in swept]
    try:
        declared = composer.config(base).optimizer.search_space()
        space = {f"optimizer.{key}": f"optimizer.{key}={sweep}" for key, sweep in declared.items()}
        space = {key: text for key, text in space.items() if key not in latest} | swept
        searched = Space([settable(text) for text in space.values()], is_rate_typed=RATE in swept)
        config = composer.config([*base, *searched.centre(0).overrides])
    except UserError as error:
        raise UserError(f"{contender.label}: {error}{_scope_hint(str(error))}") from error
    base = [text for text in base if parse_override(text).key_or_group not in space]
    set_aside = [key for key in resets if key not in latest]
    return OptimizerPlan(contender.label, "", base, searched, config, set_aside)


def _stops_training(composer: Composer, key: str, node: Any) -> bool:
    monitors = composer.registry.components["monitor"]
    monitor = None if node is None else monitors.get(node.get("name", key))
    return bool(monitor and issubclass(monitor.spec, MonitorSpec) and monitor.spec.stops_training)


def _resets(found: dict[str, Any], own: dict[str, Any]) -> dict[str, str]:
    """Returns the overrides that undo what a recipe wrote under `optimizer`, by key."""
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
