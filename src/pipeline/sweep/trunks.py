"""Lets trials that differ only in their budget train their common first steps once.

Such trials form a family, and train from the shortest to the longest. Each keeps a checkpoint of
the last step that its schedule shares with longer runs, and the next one goes on from there. A
trial that finds no such checkpoint trains from its start, with the same result.

Going on is a resume with another budget. So a user's code takes part only if a declaration or its
contract says that it ignores the budget and resumes exactly.
"""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.components.monitors.specs import TensorBoard
from pipeline.core.config.references import texts
from pipeline.core.config.stored import settings_of, to_stored
from pipeline.core.console import say
from pipeline.core.errors import RunError, UserError
from pipeline.core.machine import launched_ranks
from pipeline.core.plugin.config import Config, flatten, is_within
from pipeline.core.plugin.custom import Custom, locate
from pipeline.core.plugin.registry import discover
from pipeline.core.plugin.spec import Spec
from pipeline.core.plugin.trainer import LIMITS
from pipeline.store import code
from pipeline.store.folder import RunFolder
from pipeline.store.result import Result
from pipeline.store.sweep import TrialRecord
from pipeline.sweep.comparability import edited_keys
from pipeline.sweep.folder import JobMaker, SweepFolder, TrialJob
from pipeline.sweep.grid import Grid, Sweeper

Budget = tuple[float, ...]
"""The limits of steps, epochs and examples, with infinity for one that is not set."""
_MAY_DIFFER = (*LIMITS, "tracking.run_name", "tracking.tags", "tracking.uri")
_LIBRARIES = ("torch.nn.", "torch.optim.", "torchmetrics.")


def obstacle(config: Config) -> str | None:
    """Returns why a run's first steps may differ from a longer run's, or None if they cannot."""
    if config.lineage.fork:
        return "they are forks"
    scheduler = config.scheduler
    is_stated = _is_ours(type(scheduler)) or "shared_steps" in vars(type(scheduler))
    if not (is_stated and scheduler.shared_steps(sys.maxsize)):
        return f"scheduler={scheduler.name} may depend on the budget from its start, unlike wsd"
    for key in ("callbacks", "loggers", "profiler", "fast_dev_run"):
        if getattr(config.trainer, key, None):
            return f"trainer.{key} is set"
    if any(isinstance(monitor, TensorBoard) for monitor in config.monitor.values()):
        return "monitor=tensorboard writes files in each run's folder"
    undeclared = " and ".join(dict.fromkeys(_undeclared_code(config)))
    if undeclared:
        return (
            f"`ignores_budget = True` is not set on {undeclared}. Set it on a class that never "
            "reads the budget and that resumes exactly"
        )
    return None


def _undeclared_code(config: Config) -> Iterator[str]:
    """Names the users' code that could read the budget, or keep state that no checkpoint holds.

    Plugins for data, modifiers, scores and exports are bound by their contracts to do neither.
    """
    for part in (config.data, config.model, config.optimizer):
        if isinstance(part, Custom):
            yield from _undeclared_classes(part.model_dump())
    for spec in (config.trainer, config.model, config.optimizer, *config.monitor.values()):
        yield from _undeclared_plugin(type(spec), spec.name)
    if config.model.loss:
        yield from _undeclared_classes(config.model.loss)
    for chosen in filter(None, (group.optimizer for group in config.optimizer.groups)):
        name = chosen.get("name", "custom") if isinstance(chosen, dict) else chosen
        plugin = discover().components["optimizer"].get(name)
        if plugin and not issubclass(plugin.spec, Custom):
            yield from _undeclared_plugin(plugin.spec, name)
        else:
            yield from _undeclared_classes(chosen)


def _undeclared_plugin(spec: type[Spec], name: str) -> Iterator[str]:
    """A plugin that only changes defaults, or is a pure update rule, needs no declaration."""
    methods = (getattr(spec, method, None) for method in ("build", "after_update"))
    trains_by = [spec] if spec.kind == "trainer" else filter(None, methods)
    if not (all(map(_is_ours, trains_by)) or _is_declared(spec)):
        yield f"{spec.__name__} ({spec.kind}={name})"


def _undeclared_classes(node: str | dict[str, Any]) -> Iterator[str]:
    """A declaration covers a class's arguments too, whereas torch vouches only for its own."""
    path = node.get("_target_", "") if isinstance(node, dict) else node
    if path.startswith(_LIBRARIES):
        nested = texts(node).items()
        paths = [text for key, text in nested if key.endswith(("._target_", ".class_path"))]
        yield from (name for inner in paths for name in _undeclared_classes(inner))
        return
    try:
        is_declared = _is_declared(locate(path, "_target_"))
    except Exception:  # The user's import may raise anything, and its trial will record that.
        is_declared = False
    if not is_declared:
        yield path


def _is_ours(definition: Any) -> bool:
    return bool(definition.__module__.startswith("pipeline."))


def _is_declared(definition: object) -> bool:
    """A subclass may do anything, so it does not inherit the declaration."""
    return getattr(definition, "__dict__", {}).get("ignores_budget") is True


def _budget(config: Config) -> Budget:
    trainer = config.trainer
    limits = (trainer.max_steps, trainer.epoch_limit, trainer.max_examples)
    return tuple(limit or math.inf for limit in limits)


def _is_shorter(first: Budget, second: Budget) -> bool:
    return first != second and all(a <= b for a, b in zip(first, second, strict=True))


def _may_differ(key: str) -> bool:
    return any(is_within(key, group) for group in _MAY_DIFFER)


def _family(config: Config) -> str:
    """Returns a key that is equal for configs that differ in nothing but their budget."""
    settings = flatten(settings_of(to_stored(config)))
    kept = {key: value for key, value in settings.items() if not _may_differ(key)}
    # A default may mean something else than the same value typed out, as early stopping's does.
    picked = sorted({key for key in config.origin.picked if not _may_differ(key)})
    return json.dumps([kept, picked, list(config.modifier)], sort_keys=True)


class Trunks:
    """Finds a sweep's families, and holds each trial back until the shorter ones have ended."""

    def __init__(self, folder: SweepFolder, maker: JobMaker, sweeper: Sweeper) -> None:
        self._folder = folder
        self.sources: dict[str, list[str]] = {}
        """The shorter trials of its family, for each trial that is to share its steps."""
        self._families: dict[str, dict[str, Budget]] = defaultdict(dict)
        self._unended: set[str] = set()
        self._held: dict[str, TrialJob] = {}
        self._longer: dict[str, list[str]] = defaultdict(list)
        # A search draws new points for each budget, and its pruner reads the budget.
        if isinstance(sweeper, Grid):
            self._plan(maker, sweeper)

    def _plan(self, maker: JobMaker, grid: Grid) -> None:
        ended = [t for t in self._folder.trials.values() if t.is_done and self._shared_steps(t)]
        examples = [job.config for job in grid.examples]
        # Without this check, each round of a comparison would compose all its old trials again.
        trainers = [self._folder.run(trial).read_settings()["trainer"] for trial in ended]
        trainers += [config.trainer.model_dump() for config in examples]
        if len(set(map(_limits, trainers))) < 2:
            return
        can_share = not all(map(obstacle, examples))
        jobs = {job.folder: job for job in (grid.plan_all() if can_share else grid.examples)}
        jobs = jobs if grid.remaining else {}
        self._unended = set(jobs)
        for trial in ended:
            with suppress(UserError):  # Its preset or its plugin may be gone.
                job = maker.job(trial.overrides, trial.number, trial.folder)
                jobs.setdefault(job.folder, job)
        apart: dict[tuple[str, str], set[Budget]] = defaultdict(set)
        for name, job in jobs.items():
            reason, budget = obstacle(job.config), _budget(job.config)
            if reason:
                apart[reason, _family(job.config)].add(budget)
            else:
                self._families[_family(job.config)][name] = budget
        for reason in dict.fromkeys(reason for (reason, _), each in apart.items() if len(each) > 1):
            say(f"note: the budgets share no steps, since {reason}.")
        if all(len(family) == 1 for family in self._families.values()):
            return
        for family in self._families.values():
            for name in family.keys() & self._unended:
                self.sources[name] = [n for n in family if _is_shorter(family[n], family[name])]
                for source in self.sources[name]:
                    self._longer[source].append(name)

    def _shared_steps(self, trial: TrialRecord) -> int:
        return self._folder.run(trial).read_result().shared_steps

    def ready(self, jobs: Sequence[TrialJob]) -> list[TrialJob]:
        """Returns the jobs that can start now, and keeps the others for `after`."""
        self._held |= {job.folder: job for job in jobs if self._must_wait(job.folder)}
        return [job for job in jobs if job.folder not in self._held]

    def after(self, ended: Sequence[TrialJob]) -> list[TrialJob]:
        """Returns the jobs that were waiting only for these, however they have ended."""
        self._unended -= {job.folder for job in ended}
        longer = dict.fromkeys(name for job in ended for name in self._longer.get(job.folder, ()))
        free = [name for name in longer if name in self._held and not self._must_wait(name)]
        return [self._held.pop(name) for name in free]

    def _must_wait(self, name: str) -> bool:
        return not self._unended.isdisjoint(self.sources.get(name, ()))

    def remove_checkpoints(self) -> None:
        """Leaves each family only its latest shared checkpoint, from which it can be extended."""
        for family in self._families.values():
            trials = [self._folder.trials[name] for name in family]
            complete = [trial for trial in trials if trial.status == "finished"]
            for trial in sorted(complete, key=self._shared_steps)[:-1]:
                run, step = self._folder.run(trial), self._shared_steps(trial)
                asked_for = run.read_settings()["checkpoint"].get("keep_steps", ())
                if step != trial.steps and step not in asked_for:
                    from pipeline.store.checkpoints import discard_checkpoint

                    discard_checkpoint(run, step)


def _limits(trainer: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(trainer.get(key.removeprefix("trainer.")) for key in LIMITS)


def start_from_trunk(config: Config, sweep: Path, trial: str, sources: Sequence[str]) -> None:
    """Starts a new trial's folder from the latest step that it shares with one of `sources`."""
    from pipeline.components.models.warm_start import pin_source
    from pipeline.run.branch import branch
    from pipeline.store.checkpoints import checkpoint_steps

    path = sweep / trial
    # Under srun every rank gets here, and the others would not wait for the first one's copy.
    if not sources or RunFolder(path).holds_run() or launched_ranks()[1] > 1:
        return
    points = []
    for source in filter(RunFolder.holds_run, (RunFolder(sweep / name) for name in sources)):
        result = source.read_result()
        shared = [step for step in checkpoint_steps(source) if step <= result.shared_steps]
        points += [(step, source, result) for step in shared]
    for step, source, result in sorted(points, key=lambda point: -point[0]):
        # A checkpoint may be damaged. A fault of the trial's own shows again when it starts alone.
        with suppress(UserError, RunError):
            if _trains_alike(source, result, config) and _has_steps_left(source, step, config):
                has_stopped = (result.stopped or {}).get("by") in config.monitor
                trunk = {"trial": source.path.relative_to(sweep).as_posix(), "step": step}
                fields: dict[str, Any] = {"trunk": trunk, "shared_steps": step}
                fields["optimizer_groups"] = result.optimizer_groups
                branch(source, step, pin_source(config), path, keep_ending=has_stopped, **fields)
                return


def _trains_alike(source: RunFolder, result: Result, config: Config) -> bool:
    """Compares with what the source really trained under, which may be days old."""
    if result.changes or result.code_changes or code.changed_files(source, result.used_code):
        return False
    # The number of threads decides the order of a sum, and so a result's last digits.
    has_same_threads = source.read_settings()["trainer"]["threads"] == config.trainer.threads
    return has_same_threads and all(map(_may_differ, edited_keys(source, config)))


def _has_steps_left(source: RunFolder, step: int, config: Config) -> bool:
    """Two budgets can end with the same update, as 100 and 101 examples may."""
    from pipeline.store.checkpoints import read_checkpoint_at

    if step < source.read_result().steps:
        return True
    checkpoint = read_checkpoint_at(source, step)
    done = (step, checkpoint["epoch"], checkpoint["examples"])
    return all(count < limit for count, limit in zip(done, _budget(config), strict=True))
