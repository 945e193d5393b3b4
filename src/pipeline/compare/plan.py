"""Decides every run's overrides, so that the optimizer is all that differs."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf
from pydantic import ValidationError

from pipeline.compare.curves import curve_spec, evaluation_overrides, may_give_speedup
from pipeline.compare.record import FORMAT
from pipeline.compare.request import BUDGETS, Arguments, Contender
from pipeline.compare.tuning import RATE, Point, Space
from pipeline.core.config.compose import Composer
from pipeline.core.config.faster_trainer import find_faster_trainer
from pipeline.core.config.overrides import (
    merge_lists,
    override_key,
    parse_override,
    picked_keys,
    quote,
)
from pipeline.core.credentials import hide_credentials
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import LIST_KINDS, Config, flatten, is_within
from pipeline.core.plugin.monitor import MonitorSpec
from pipeline.store.folder import RunFolder
from pipeline.sweep.ranking import LABEL_KEY
from pipeline.sweep.space import choices, read_arguments

MAX_EXPERIMENTS = 200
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
    dropped: dict[str, Any]
    """What the recipe sets for the optimizer or for stopping early, and this one does not get."""
    is_tunable: bool = True
    """False if the optimizer declares that it has nothing to tune."""
    tags: tuple[str, ...] = ()
    """The overrides that label its runs in MLflow."""

    def config_of(self, run: Path) -> Config:
        """Returns the config of one of its runs, with the credentials that were not stored."""
        return RunFolder(run).read_config([t for t in self.base if hide_credentials(t) != t])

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
    recipe: str
    study: str
    """The name without the budget, which the workloads of one speed-up share."""
    swept: dict[str, Any] = field(default_factory=dict)
    scores_last_weights: bool = False

    @property
    def config(self) -> Config:
        return self.entries[0].config

    @property
    def test_spec(self) -> str:
        held_out = [name for name, spec in self.config.eval.items() if spec.held_out]
        return "test" if "test" in held_out else next(iter(held_out), "")

    @property
    def curve_spec(self) -> str:
        return curve_spec(self.config)

    @property
    def budget(self) -> str:
        trainer = self.config.trainer
        limits = (trainer.max_steps, trainer.epoch_limit, trainer.max_examples)
        named = zip(limits, BUDGETS.values(), strict=True)
        return " or ".join(f"{count:,} {unit}" for count, unit in named if count)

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
    stored_format: int = FORMAT,
    suite_sets_optimizers: bool = True,
) -> list[Workload]:
    """A comparison goes on as it began. Format 1 kept the default trainer. Format 2 changed it
    even where that lost a setting, and its runs had no curves or labels of their own."""
    is_current = stored_format > 2
    recipes = [*suite.items(), *((t.partition("=")[2], [t]) for t in arguments.experiments)]
    workloads: list[Workload] = []
    for name, recipe in recipes or [("", [])]:
        for_all = [text for text in recipe if suite_sets_optimizers and _is_for_contenders(text)]
        others = [text for text in recipe if text not in for_all]
        contenders = [replace(c, overrides=[*for_all, *c.overrides]) for c in arguments.contenders]
        fixed, axes = _split_sweeps(composer, name, [*others, *arguments.shared])
        if len(workloads) + math.prod(map(len, axes.values())) > MAX_EXPERIMENTS:
            raise UserError(
                f"That makes over {MAX_EXPERIMENTS} experiments, and each is tuned by itself. "
                f"Give fewer values of {' or '.join(axes) or 'experiment'}."
            )
        budgets = [values for key, values in axes.items() if key in BUDGETS]
        for setting in itertools.product(*(v for key, v in axes.items() if key not in BUDGETS)):
            study = []
            of_recipe = _set_by_recipe(composer, [*fixed, *setting, *(b[0] for b in budgets)])
            for budget in itertools.product(*budgets):
                swept = [*setting, *budget]
                entries = [_entry(composer, [*fixed, *swept], c, of_recipe) for c in contenders]
                if stored_format > 1:
                    entries = _with_faster_trainer(composer, entries, is_current)
                # A swept `data` names the experiments by itself.
                title = name or ("" if "data" in axes else entries[0].config.data.name)
                study.append(_workload(title, swept, entries))
                _check_splits(study[-1])
            workloads += _prepared_for_report(composer, study) if is_current else study
    if len({workload.name for workload in workloads}) < len(workloads):
        raise UserError("An experiment has the name of one of the suite's workloads. Rename one.")
    return workloads


def _is_for_contenders(text: str) -> bool:
    """Returns whether a suite's override is the optimizer's, or is to be tuned with it."""
    override = parse_override(text)
    key = override.key_or_group
    is_tuned = is_within(key, "scheduler") or key.startswith("modifier.")
    return bool(key.startswith("optimizer.") or (is_tuned and override.is_sweep_override()))


def _split_sweeps(
    composer: Composer, name: str, texts: list[str]
) -> tuple[list[str], dict[str, list[str]]]:
    """Returns the overrides that have one value, and each swept key's overrides."""

    def slot(override: Override) -> str:
        adds_entry = override.is_add() and override.key_or_group in LIST_KINDS
        return str(override.input_line if adds_entry else override.key_or_group)

    def stays(override: Override) -> bool:
        last = latest[slot(override)]
        is_outdated = override.key_or_group in BUDGETS and override.input_line != last.input_line
        return not (override.is_sweep_override() or last.is_sweep_override() or is_outdated)

    latest = {slot(override): override for override in map(parse_override, texts)}
    axes = {}
    for key, override in latest.items():
        if override.is_sweep_override():
            _check_sweep(name, override)
            [sweep] = read_arguments(None, [str(override.input_line)], composer.loader)
            axes[key] = list(dict.fromkeys(choices(sweep)))
    return [text for text in texts if stays(parse_override(text))], axes


def _check_sweep(name: str, override: Override) -> None:
    key, place = override.key_or_group, f"{name}: " if name else ""
    if key == "seed":
        raise UserError(f"{place}seed has several values. Use --seeds K.")
    if key in ("optimizer", "modifier") or override.is_hydra_override():
        raise UserError(f"{place}{key} has several values, and cannot make experiments.")
    if override.is_interval_sweep():
        raise UserError(
            f"{place}only the optimizer and the scheduler are tuned, and each value of {key} is an "
            f"experiment. List them, as in {key}=A,B, in place of an interval."
        )


def _workload(recipe: str, swept: Sequence[str], entries: list[OptimizerPlan]) -> Workload:
    parsed = [parse_override(hide_credentials(text)) for text in swept]
    values = {override.key_or_group: override.value() for override in parsed}
    settings = [str(o.input_line).lstrip("+") for o in parsed if o.key_or_group not in BUDGETS]
    study = ", ".join(filter(None, [recipe, *settings]))
    name = study + "".join(f", {v} {BUDGETS[key]}" for key, v in values.items() if key in BUDGETS)
    return Workload(name, [replace(e, workload=name) for e in entries], recipe, study, values)


def _prepared_for_report(composer: Composer, study: list[Workload]) -> list[Workload]:
    """Labels the runs of one study, and has them scored as its curves and its speed-up need."""
    configs = [[entry.config for entry in workload.entries] for workload in study]
    # Where the kind of schedule is tuned, a config shows only one of them.
    has_one_schedule = all("scheduler" not in entry.space.sweeps for entry in study[0].entries)
    last_only = has_one_schedule and may_give_speedup(configs)
    overrides = evaluation_overrides([workload.config for workload in study], last_only)
    prepared = []
    for workload, texts in zip(study, overrides, strict=True):
        entries = [
            replace(entry, tags=(f"++{LABEL_KEY}={quote(entry.label)}",))
            for entry in workload.entries
        ]
        is_changed = False
        with suppress(UserError):  # The trainer's own keys may say when to validate.
            entries, is_changed = _with_overrides(composer, entries, texts), True
        prepared.append(
            replace(workload, entries=entries, scores_last_weights=last_only and is_changed)
        )
    return prepared


def _with_overrides(
    composer: Composer, entries: list[OptimizerPlan], texts: list[str]
) -> list[OptimizerPlan]:
    if not texts:
        return entries
    changed = []
    for entry in entries:
        keys = set(map(override_key, texts))
        base = [*(text for text in entry.base if override_key(text) not in keys), *texts]
        config = composer.config([*base, *entry.space.centre(0).overrides])
        changed.append(replace(entry, base=base, config=config))
    return changed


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


def _set_by_recipe(composer: Composer, shared: list[str]) -> dict[str, Any]:
    """Returns what the recipe sets for the optimizer and the monitors, as it is written."""
    try:
        composed = composer.compose(shared)
    except UserError:  # The recipe may fit only the optimizers that were named.
        return {}
    picked = [
        key for key in (*composed.hydra.runtime.choices.picked, *picked_keys(shared)) if "." in key
    ]
    nodes: Any = OmegaConf.to_container(OmegaConf.masked_copy(composed, ["optimizer", "monitor"]))
    return {k: v for k, v in flatten(nodes).items() if any(is_within(k, key) for key in picked)}


def _entry(
    composer: Composer, shared: list[str], contender: Contender, of_recipe: dict[str, Any]
) -> OptimizerPlan:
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
    found = flatten(nodes[0])
    of_recipe = {key: found.get(key.removeprefix("optimizer.")) for key in resets} | of_recipe
    kept = flatten(config.as_dict())
    dropped = {
        key: value
        for key, value in of_recipe.items()
        if key in space or key not in kept or (is_within(key, "optimizer") and kept[key] != value)
    }
    return OptimizerPlan(contender.label, "", base, searched, config, dropped, bool(declared))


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
