"""Lets trials that differ only in their budget train their common first steps once.

Such trials form a family, and train from the shortest to the longest. Each keeps a checkpoint of
the last step that its schedule shares with longer runs, and the next one goes on from there. A
trial that finds no such checkpoint trains from its start, with the same result.
"""

import inspect
import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.components.monitors.specs import TensorBoard
from pipeline.core.compat.lightning import is_subclass
from pipeline.core.config.references import texts
from pipeline.core.config.stored import settings_of, to_stored
from pipeline.core.console import say
from pipeline.core.errors import RunError, UserError
from pipeline.core.machine import launched_ranks
from pipeline.core.plugin.config import Config, flatten, is_within
from pipeline.core.plugin.custom import locate
from pipeline.core.plugin.optimizer import OptimizerSpec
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
# These keys may name code that the run cannot watch: a module, a loss, data or an optimizer plugin.
_NAMES_OF_CODE = re.compile(
    r"(model|data)\._target_|model\.loss(\._target_)?|optimizer\.groups\.\d+\.optimizer(\.name)?"
)
_LIBRARIES = ("torch.", "torchmetrics.")


def obstacle(config: Config) -> str | None:
    """Returns why a run's first steps may depend on its budget, or None if they do not."""
    if config.lineage.fork:
        return "they are forks"
    scheduler = config.scheduler
    is_built_in = type(scheduler).__module__.startswith("pipeline.")
    is_stated = is_built_in or "shared_steps" in vars(type(scheduler))
    if not (is_stated and scheduler.shared_steps(sys.maxsize)):
        return f"scheduler={scheduler.name} may depend on the budget from its start, unlike wsd"
    for key in ("callbacks", "loggers", "profiler", "fast_dev_run"):
        if getattr(config.trainer, key, None):
            return f"trainer.{key} is set"
    if any(isinstance(monitor, TensorBoard) for monitor in config.monitor.values()):
        return "monitor=tensorboard writes files in each run's folder"
    for spec in (config.trainer, config.optimizer):
        if _is_given_budget(type(spec)):
            return f"{spec.kind}={spec.name} does not declare ignores_budget"
    for key, name in texts(config.as_dict()).items():
        if _must_declare(key, name) and not _is_declared(key, name):
            return f"{name} does not declare ignores_budget"
    return None


def _is_given_budget(spec: type[Spec]) -> bool:
    """Returns whether a plugin can read the budget unseen. The run watches all the others."""
    if spec.__module__.startswith("pipeline.") or vars(spec).get("ignores_budget"):
        return False
    if not issubclass(spec, OptimizerSpec):
        return True
    takes_context = "context" in inspect.signature(spec.build).parameters
    return takes_context or spec.after_update is not OptimizerSpec.after_update


def _must_declare(key: str, name: str) -> bool:
    return bool(_NAMES_OF_CODE.fullmatch(key)) and not name.startswith(_LIBRARIES)


def _is_declared(key: str, name: str) -> bool:
    try:
        if key.startswith("optimizer."):
            return "." in name or not _is_given_budget(discover().find("optimizer", name).spec)
        found = locate(name, key)
    except Exception:  # The user's import may raise anything, and its trial will record that.
        return False
    if key == "model._target_" and not is_subclass(found, "LightningModule"):
        return True
    is_loss_function = key.startswith("model.loss") and inspect.isfunction(found)
    return is_loss_function or getattr(found, "__dict__", {}).get("ignores_budget") is True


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
        self._explained: set[str] = set()
        self._held: dict[str, TrialJob] = {}
        self._longer: dict[str, list[str]] = defaultdict(list)
        # A search draws new points for each budget, and its pruner reads the budget.
        if isinstance(sweeper, Grid):
            self._plan(maker, sweeper)

    def _plan(self, maker: JobMaker, grid: Grid) -> None:
        ended = [t for t in self._folder.trials.values() if t.is_done and self._shared_steps(t)]
        examples = [job.config for job in grid.examples]
        # Without this check, each round of a comparison would compose all its old trials again.
        old = {_budget_of_run(self._folder.run(trial)) for trial in ended}
        if len({*map(_limits, examples), *old}) < 2:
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
            self._explain(reason)
        if all(len(family) == 1 for family in self._families.values()):
            return
        for family in self._families.values():
            for name in family.keys() & self._unended:
                self.sources[name] = [n for n in family if _is_shorter(family[n], family[name])]
                for source in self.sources[name]:
                    self._longer[source].append(name)

    def _explain(self, reason: str) -> None:
        if reason not in self._explained:
            self._explained.add(reason)
            say(f"note: the budgets share no steps, since {reason}.")

    def _shared_steps(self, trial: TrialRecord) -> int:
        return self._folder.run(trial).read_result().shared_steps

    def ready(self, jobs: Sequence[TrialJob]) -> list[TrialJob]:
        """Returns the jobs that can start now, and keeps the others for `after`."""
        self._held |= {job.folder: job for job in jobs if self._must_wait(job.folder)}
        return [job for job in jobs if job.folder not in self._held]

    def after(self, ended: Sequence[TrialJob]) -> list[TrialJob]:
        """Returns the jobs that were waiting only for these, however they have ended."""
        self._unended -= {job.folder for job in ended}
        for run in (RunFolder(self._folder.path / job.folder) for job in ended):
            reason = self._longer and run.holds_run() and run.read_result().trunk_obstacle
            if reason:
                self._explain(reason)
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


def _limits(config: Config) -> tuple[Any, ...]:
    return tuple(getattr(config.trainer, key.partition(".")[2]) for key in LIMITS)


def _budget_of_run(run: RunFolder) -> tuple[Any, ...]:
    trainer = run.read_settings()["trainer"]
    return tuple(trainer.get(key.partition(".")[2]) for key in LIMITS)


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
