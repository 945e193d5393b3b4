"""The sweep folder: its trials, its lock and sweep.json."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from pipeline.console import short_path
from pipeline.errors import UserError
from pipeline.record.folder import RunFolder
from pipeline.record.locate import SWEEP_FILE
from pipeline.sweep.jobs import Job
from pipeline.sweep.summary import Summary, Trial, read_summary, write_summary

SAVE_SECONDS = 2


class Ledger:
    """The trials' own folders are the truth; sweep.json may lag behind them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = read_summary(path) if (path / SWEEP_FILE).is_file() else Summary()
        self.trials = {trial.folder: trial for trial in self.summary.trials}
        self.next_number = max((trial.number for trial in self.summary.trials), default=-1) + 1
        self._saved_at = 0.0
        self.was_saved = False
        self.refresh_all()

    def add(self, job: Job) -> Trial:
        if other := self.trials.get(job.folder):
            raise UserError(
                f"hydra.sweep.subdir gives two trials the folder '{job.folder}': "
                f"[{' '.join(other.overrides)}] and [{' '.join(job.overrides)}]. "
                "Put ${hydra.job.num} in it."
            )
        if RunFolder(self.path / job.folder).holds_run():
            raise UserError(
                f"{RunFolder(self.path / job.folder)} holds a run that is no part of this sweep. "
                "Choose another hydra.sweep.dir."
            )
        trial = self.trials[job.folder] = Trial(
            number=job.number,
            folder=job.folder,
            overrides=job.overrides,
            config_hash=job.config_hash(),
        )
        self.next_number = max(self.next_number, job.number + 1)
        return trial

    def folder(self, trial: Trial) -> RunFolder:
        return RunFolder(self.path / trial.folder)

    def refresh(self, trial: Trial) -> None:
        folder = self.folder(trial)
        if not folder.holds_run():
            trial.status, trial.objective, trial.error, trial.steps = "pending", None, None, 0
            return
        result = folder.read_result()
        for name in ("status", "objective", "objective_name", "direction", "steps", "error"):
            setattr(trial, name, getattr(result, name))

    def refresh_all(self) -> None:
        for trial in self.trials.values():
            self.refresh(trial)
            folder = self.folder(trial)
            if trial.status == "running" and not folder.is_live():
                # Its process was killed along with the sweep, through no fault of its own.
                with contextlib.suppress(UserError), folder.owned():
                    if folder.read_result().status == "running":
                        folder.update(status="interrupted")
                self.refresh(trial)

    def reopen(self, trial: Trial) -> None:
        """A failed trial goes on from its checkpoint, or starts anew if it never began."""
        folder = self.folder(trial)
        if folder.read_result().data_fingerprint:
            folder.update(status="interrupted")
        else:
            folder.result_file.unlink()
        self.refresh(trial)

    def save(self) -> None:
        self.summary.trials = list(self.trials.values())
        write_summary(self.path, self.summary)
        self._saved_at, self.was_saved = time.monotonic(), True

    def save_now_and_then(self) -> None:
        """A save after each trial would make a sweep's cost grow with the square of its size."""
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.save()


@contextlib.contextmanager
def open_ledger(path: Path) -> Iterator[Ledger]:
    """Keeps other processes out. A sweep that is refused before it begins leaves no folder."""
    folder = RunFolder(path)
    if folder.holds_run():
        raise UserError(f"{folder} holds a single run. Choose another hydra.sweep.dir.")
    created = [parent for parent in (path, *path.parents) if not parent.exists()]
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"hydra.sweep.dir: cannot create {short_path(path)}: {error}") from error
    with folder.owned():
        try:
            yield Ledger(path)
        finally:
            if created and not (path / SWEEP_FILE).exists():
                with contextlib.suppress(OSError):
                    for lock in path.glob(".*.lock"):
                        lock.unlink()
                    for parent in created:
                        parent.rmdir()
