"""The sweep folder: its trials, its lock and sweep.json."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from pipeline.console import short_path
from pipeline.errors import UserError
from pipeline.record.folder import LOG_FILE, NAMES_OF_A_RUN, RunFolder
from pipeline.record.locate import SWEEP_FILE, all_folders
from pipeline.record.older_files import older_files
from pipeline.record.sweep import (
    FOLD,
    Summary,
    TrialRecord,
    read_summary,
    stopped_early,
    write_summary,
)
from pipeline.sweep.jobs import TrialJob
from pipeline.sweep.ranking import rank, varied_settings, varying_keys

SAVE_SECONDS = 2
_FROM_RESULT = [
    "status",
    "failure_kind",
    "objective",
    "objective_name",
    "direction",
    "steps",
    "error",
]


class SweepFolder:
    """The trials' own folders are the truth; sweep.json may lag behind them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = read_summary(path) if (path / SWEEP_FILE).is_file() else Summary()
        self.trials = {trial.folder: trial for trial in self.summary.trials}
        self.next_number = max((trial.number for trial in self.summary.trials), default=-1) + 1
        self._next_save = 0.0
        self._refresh_all()
        for run in map(self.run, self.summary.trials):
            if run.path.is_dir() and not run.holds_run():
                if self.summary.format < 3:  # What is there is left of a start that was killed.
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
        source = (
            run.read_result() if run.holds_run() else TrialRecord(number=0, folder="", overrides=[])
        )
        for name in _FROM_RESULT:
            setattr(trial, name, getattr(source, name))
        trial.stopped_early = stopped_early(trial.status, getattr(source, "stopped", None))

    def _refresh_all(self) -> None:
        for trial in self.trials.values():
            self.refresh(trial)
            if trial.status == "running" and self.run(trial).mark_if_killed():
                self.refresh(trial)

    def reopen(self, trial: TrialRecord) -> None:
        """A failed trial goes on from its checkpoint, or starts anew if it never began."""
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
        """Of folds by time, the last has trained on the most history. The best is the easiest."""
        for row in self.summary.ranking:
            if not any(FOLD in self.trials[name].settings for name in row.trials):
                continue
            if self.run(self.trials[row.trials[0]]).read_settings()["data"].get("time"):
                # The sort is stable, so the best seed of the last fold comes first.
                row.trials.sort(key=lambda name: -self.trials[name].settings.get(FOLD, 0))
        if self.summary.ranking:
            self.summary.winner = self.summary.ranking[0].trials[0]

    def save(self) -> None:
        self.summary.trials = list(self.trials.values())
        write_summary(self.path, self.summary)
        self._next_save = time.monotonic() + SAVE_SECONDS * max(1, len(self.trials) / 1000)

    def save_if_due(self) -> None:
        """A save after each trial would make a sweep's cost grow with the square of its size."""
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
    """Keeps other processes out. A sweep that is refused before it begins leaves no folder."""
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
