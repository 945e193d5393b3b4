"""Feeds trials to Hydra's other launchers, which take a batch and return when all of it ends."""

import dataclasses
import itertools
import os
import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig

from pipeline.config.overrides import quote
from pipeline.console import say, warn
from pipeline.errors import RunError
from pipeline.machine import allowed_cores
from pipeline.record.folder import RunFolder
from pipeline.sweep.jobs import Job
from pipeline.sweep.task import TrialTask

TICK_SECONDS = 1
LEASE = ".lease-"


class Batches:
    def __init__(self, context: HydraContext, master: DictConfig) -> None:
        self._context, self._master = context, master
        self._path = Path(master.hydra.sweep.dir)
        self._launcher = master.hydra.launcher._target_.rpartition(".")[2]
        self.size: int | None = None
        self.keeps_terminal = self._launcher == "BasicLauncher"
        self.is_remote = self._launcher not in ("BasicLauncher", "JoblibLauncher", "LocalLauncher")

    def fit(self, task: TrialTask, total: int) -> TrialTask:
        """Shares out this machine's cores, where the trials run on it."""
        cores, at_a_time = allowed_cores(), None
        if self._launcher == "JoblibLauncher":
            n_jobs = self._master.hydra.launcher.n_jobs
            at_a_time = n_jobs if n_jobs > 0 else max(1, cores + 1 + n_jobs)
        elif self._launcher == "LocalLauncher":  # submitit's, which starts a whole batch at once.
            at_a_time = self.size = self.size or cores
        return dataclasses.replace(
            task,
            cores=at_a_time and max(1, cores // min(at_a_time, total)),
            in_process=self.keeps_terminal,
            sweep_pid=None if self.is_remote else os.getpid(),
        )

    def run(
        self, task: TrialTask, jobs: Iterable[Job], total: int, tick: Callable[[], None]
    ) -> Generator[Job]:
        lease = self._path / f"{LEASE}{secrets.token_hex(4)}"
        task, waiting = dataclasses.replace(self.fit(task, total), lease=lease), iter(jobs)
        launcher = Plugins.instance().instantiate_launcher(self._context, task, self._master)
        batch: list[Job] = []
        lease.touch()
        try:
            while batch := list(itertools.islice(waiting, 1 if self.keeps_terminal else self.size)):
                with _ticking((lambda: None) if self.keeps_terminal else tick):
                    self._launch(launcher, batch)
                yield from batch
        finally:
            lease.unlink(missing_ok=True)
            if self._any_live(batch):
                say("Saving the trials that are under way.")
                self._await(batch)

    def _launch(self, launcher: Launcher, batch: Sequence[Job]) -> None:
        # A launcher numbers its jobs in a row, and those of a resumed sweep have gaps.
        pinned = [[*job.overrides, f"hydra.sweep.subdir={quote(job.folder)}"] for job in batch]
        try:
            outcomes = launcher.launch(pinned, batch[0].number)
        except Exception as error:
            # submitit gives up at the first job that is lost, while the others train on.
            if self._any_live(batch):
                warn("the launcher has lost a job. Waiting for the others.")
                self._await(batch)
            raise RunError(f"The launcher failed: {str(error).strip()}") from error
        for outcome in outcomes:
            # A trial's own failure is in its folder; any other would be lost.
            fault = outcome._return_value
            if outcome.status is JobStatus.FAILED and not isinstance(fault, RunError):
                raise fault

    def _any_live(self, batch: Sequence[Job]) -> bool:
        folders = (RunFolder(self._path / job.folder) for job in batch)
        return any(folder.holds_run() and folder.is_live() for folder in folders)

    def _await(self, batch: Sequence[Job]) -> None:
        while self._any_live(batch):
            time.sleep(TICK_SECONDS)


def recall_jobs(sweep: Path) -> None:
    """Has the jobs that a killed sweep left on a cluster save and stop."""
    for lease in sweep.glob(f"{LEASE}*"):
        lease.unlink()


@contextmanager
def _ticking(tick: Callable[[], None]) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(TICK_SECONDS):
            tick()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
