"""A sweep's trials: each one's config and folder, and their record in sweep.json."""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from omegaconf import DictConfig, OmegaConf

from pipeline.core.compat.hydra import as_current
from pipeline.core.config.compose import Composer, TrialComposer, resolve
from pipeline.core.config.faster_trainer import find_faster_trainer
from pipeline.core.config.stored import (
    has_first_defaults,
    recorded_directions,
    settings_of,
    to_stored,
)
from pipeline.core.config.validate import parse
from pipeline.core.console import short_path, warn
from pipeline.core.errors import RunError, UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.spec import Options
from pipeline.store.folder import LOG_FILE, NAMES_OF_A_RUN, RunFolder
from pipeline.store.inventory import older_files
from pipeline.store.lineage import SweepPins
from pipeline.store.locate import COMPARISON_FILE, SWEEP_FILE, all_folders, run_folders
from pipeline.store.sweep import (
    FOLD,
    SweepSummary,
    TrialRecord,
    read_summary,
    stopped_early,
    write_summary,
)
from pipeline.sweep.conditions import ConditionalKeys
from pipeline.sweep.ranking import (
    key_of,
    label,
    may_choose_group,
    rank,
    varied_settings,
    varying_keys,
)

SomeOptions = TypeVar("SomeOptions", bound=Options)
SAVE_SECONDS = 2
_FROM_RESULT = ("status", "failure_kind", "objective", "objective_name", "direction", "steps")


@dataclass(frozen=True, eq=False)
class TrialJob:
    number: int
    overrides: list[str]
    config: Config
    folder: str
    """The trial's folder, relative to the sweep's."""

    def identity(self) -> str:
        """Returns a digest that is equal for two spellings of the same trial."""
        settings = settings_of(to_stored(self.config))
        del settings["tracking"]["uri"]
        # A user's module may have its own optimizer, which gives way to any that was picked.
        is_picked = isinstance(self.config.model, Custom) and self.config.picked("optimizer")
        order = list(self.config.modifier)  # Sorting the keys would lose it.
        text = json.dumps([settings, is_picked, order], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()


class JobMaker:
    """Composes each trial's config from the sweep's config and the trial's overrides."""

    def __init__(
        self, composer: Composer, master: DictConfig, pins: SweepPins | None = None
    ) -> None:
        self.composer, self.master, self.pins = composer, master, pins or SweepPins()
        self.varying: tuple[str, ...] = ()
        """The keys that tell the trials apart, in their names and in errors."""
        self._trials = TrialComposer(composer.loader, master)
        self._folds: dict[tuple[str, ...], list[list[str]]] = {}
        self._older = _older_directions(Path(master.hydra.sweep.dir))

    def job(self, overrides: Sequence[str], number: int = 0, folder: str | None = None) -> TrialJob:
        with self.naming_point(overrides), self.composer.explained(list(overrides)):
            composed = self._trials.compose(overrides, number, folder)
            config, path = resolve(composed), Path(composed.hydra.sweep.subdir)
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise UserError(f"hydra.sweep.subdir: '{path}' is not a folder within the sweep's.")
        if self._older is not None:  # New trials must be comparable with the old ones.
            origin = config.origin._replace(has_first_defaults=True, directions=self._older)
            config = config.model_copy(update={"origin": origin})
        return TrialJob(number, list(overrides), self.pins.apply(config), path.as_posix())

    def conditional_keys(self, points: Sequence[Sequence[str]]) -> ConditionalKeys:
        def compose(choices: Sequence[str]) -> DictConfig:
            with self.composer.explained(list(choices)):
                return self._trials.compose(choices, 0, "0")

        return ConditionalKeys(compose, points)

    def choose_trainer(self, points: Sequence[Sequence[str]]) -> None:
        """Pins a faster trainer for a new sweep, if one can train all of these points."""
        config_dir = self.composer.config_dir
        if config_dir and RunFolder(config_dir).holds_run():
            return  # A sweep around a stored run keeps that run's trainer.
        # One point stands for all with the same choices and keys. `pins.apply` checks each again.
        kinds = {
            tuple(text if may_choose_group(key_of(text)) else key_of(text) for text in point): point
            for point in reversed(points)
        }

        def compose_with(*added: str) -> list[Config]:
            return [self.job([*point, *added]).config for point in kinds.values()]

        with contextlib.suppress(UserError):  # The check of the trials reports it.
            found = find_faster_trainer(compose_with(), compose_with)
            self.pins.trainer = found[0] if found else None

    def folds(self, point: Sequence[str]) -> list[list[str]]:
        """Returns the overrides that repeat a point on each fold, or `[[]]` if it needs none."""
        deciding = tuple(text for text in point if _may_set_folds(key_of(text)))
        if deciding not in self._folds:
            data = self.job(point).config.data
            is_open = getattr(data, "fold", None) is None
            count = is_open and getattr(data, "folds", None)
            self._folds[deciding] = [[f"{FOLD}={fold}"] for fold in range(count or 0)] or [[]]
        return self._folds[deciding]

    def composed(self, job: TrialJob) -> DictConfig:
        """Returns the job's Hydra config, which the next call overwrites."""
        return self._trials.compose(job.overrides, job.number, job.folder)

    @contextlib.contextmanager
    def naming_point(self, overrides: Sequence[str]) -> Iterator[None]:
        """Adds the point's settings to the message of a UserError."""
        try:
            yield
        except UserError as error:
            point = label(overrides, self.varying)
            raise UserError(f"{error}\nThis is at the point {point}" if point else error) from error


def _older_directions(sweep: Path) -> dict[str, Literal["min", "max"]] | None:
    """Returns the metrics' stored directions, if the sweep began with the first defaults."""
    comparisons = (path for path in sweep.parents if (path / COMPARISON_FILE).is_file())
    directions = None
    for run in run_folders(next(comparisons, sweep)):
        try:
            if not has_first_defaults(run.read_stored()):
                break
            directions = recorded_directions(run.read_result()) | (directions or {})
        except UserError:  # A damaged trial is reported where the sweep needs it.
            continue
    return directions


def _may_set_folds(key: str) -> bool:
    return key in (FOLD, "data.folds") or may_choose_group(key)


def read_options(options: type[SomeOptions], master: DictConfig, key: str) -> SomeOptions:
    node = OmegaConf.select(master, key)
    # Interpolations in `params` are for each trial to resolve.
    values: Any = OmegaConf.to_container(node, resolve=False)
    with as_current(master):
        for name in values.keys() - {"params"}:
            values[name] = values[name] if OmegaConf.is_config(node[name]) else node[name]
    values.pop("_target_", None)
    return parse(options, values, key)


class SweepFolder:
    """The trials of a sweep. Their own folders are the truth, and sweep.json may lag behind."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = read_summary(path) if (path / SWEEP_FILE).is_file() else SweepSummary()
        self.trials = {trial.folder: trial for trial in self.summary.trials}
        self.next_number = max((trial.number for trial in self.summary.trials), default=-1) + 1
        self._next_save = 0.0
        self._refresh_all()
        for run in map(self.run, self.summary.trials):
            if run.path.is_dir() and not run.holds_run():
                if self.summary.format < 3:  # These files are left from a start that was killed.
                    run.inventory.begin_with(older_files(run.path))
                _require_room_for_trial(run)

    def __str__(self) -> str:
        return str(RunFolder(self.path))

    def add(self, job: TrialJob) -> TrialRecord:
        if other := self.trials.get(job.folder):
            raise UserError(
                f"hydra.sweep.subdir gives two trials the folder '{job.folder}': "
                f"[{' '.join(other.overrides)}] and [{' '.join(job.overrides)}]. "
                "Put ${hydra.job.num} in it."
            )
        trial = TrialRecord(number=job.number, folder=job.folder, overrides=job.overrides)
        if self.run(trial).holds_run():
            raise UserError(
                f"{self.run(trial)} holds a run that is no part of this sweep. "
                "Choose another hydra.sweep.dir."
            )
        _require_room_for_trial(self.run(trial))
        self.trials[job.folder] = trial
        self.next_number = max(self.next_number, job.number + 1)
        return trial

    def run(self, trial: TrialRecord) -> RunFolder:
        return RunFolder(self.path / trial.folder)

    def refresh(self, trial: TrialRecord) -> None:
        run = self.run(trial)
        pending = TrialRecord(number=0, folder="", overrides=[])
        source = run.read_result() if run.holds_run() else pending
        for name in (*_FROM_RESULT, "error"):
            setattr(trial, name, getattr(source, name))
        trial.stopped_early = stopped_early(trial.status, getattr(source, "stopped", None))

    def _refresh_all(self) -> None:
        for trial in self.trials.values():
            self.refresh(trial)
            if trial.status == "running" and self.run(trial).mark_if_killed():
                self.refresh(trial)

    def reopen(self, trial: TrialRecord) -> None:
        """Lets a failed trial go on from its checkpoint, or start anew if it never began."""
        run = self.run(trial)
        if run.read_result().data_fingerprint:
            with run.editing() as result:
                result.end("interrupted")
        else:
            run.inventory.discard(run.result_file)
        self.refresh(trial)

    def rank(self) -> None:
        """Brings sweep.json up to date with the trials' folders."""
        trials = self.summary.trials = list(self.trials.values())
        varying = varying_keys(trial.overrides for trial in trials)
        self._refresh_all()
        for trial in trials:
            trial.settings = varied_settings(trial.overrides, varying)
        rank(self.summary)
        self._put_last_folds_first()
        self.save()

    def _put_last_folds_first(self) -> None:
        """With folds by time, makes the last fold a point's winner.

        It has trained on the most history, whereas the fold with the best score is only the
        easiest.
        """
        for row in self.summary.ranking:
            if not any(FOLD in self.trials[name].settings for name in row.trials):
                continue
            if self.run(self.trials[row.trials[0]]).read_settings()["data"].get("time"):
                # The sort is stable, so the best seed of the last fold comes first.
                row.trials.sort(key=lambda name: -self.trials[name].settings.get(FOLD, 0))
        if self.summary.ranking:
            self.summary.winner = self.summary.ranking[0].trials[0]

    def fail_if(self, problem: str | None) -> None:
        """Fails the sweep if a check at its end has found that the ranking does not hold."""
        if problem:
            self.summary.fail(RunError(problem))
            warn(problem)

    def save(self) -> None:
        self.summary.trials = list(self.trials.values())
        write_summary(self.path, self.summary)
        self._next_save = time.monotonic() + SAVE_SECONDS * max(1, len(self.trials) / 1000)

    def save_if_due(self) -> None:
        """Saves now and then, since saving after each trial would take quadratic time."""
        if time.monotonic() > self._next_save:
            self.save()


def _require_room_for_trial(run: RunFolder) -> None:
    if run.path.exists():
        run.require_free([*NAMES_OF_A_RUN, LOG_FILE], "hydra.sweep.dir")


def _require_room_for_sweep(folder: RunFolder) -> None:
    if folder.holds_run():
        raise UserError(f"{folder} holds a single run. Choose another hydra.sweep.dir.")
    if (folder.path / SWEEP_FILE).is_file() or not folder.path.is_dir():
        return
    if other := next(all_folders(folder.path), None):
        raise UserError(
            f"{RunFolder(other)} holds a run that is no part of this sweep. "
            "Choose another hydra.sweep.dir."
        )
    folder.require_free(["report.html", "ranking.csv"], "hydra.sweep.dir")


@contextlib.contextmanager
def open_folder(path: Path) -> Iterator[SweepFolder]:
    """Locks the sweep's folder. A sweep that is refused before it begins leaves no folder."""
    folder = RunFolder(path)
    _require_room_for_sweep(folder)
    created = [parent for parent in (path, *path.parents) if not parent.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"hydra.sweep.dir: cannot create {short_path(path)}: {error}") from error
    with folder.owned():
        try:
            yield SweepFolder(path)
        finally:
            if created and not (path / SWEEP_FILE).exists():
                with contextlib.suppress(OSError):
                    for lock in path.glob(".*.lock"):
                        lock.unlink()
                    if not folder.inventory.paths():
                        folder.inventory.file.unlink(missing_ok=True)
                    for parent in created:
                        parent.rmdir()
