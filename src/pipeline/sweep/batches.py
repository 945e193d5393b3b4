"""Feeds trials to Hydra's other launchers, which take a batch and return when all of it ends."""

import dataclasses
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager

from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig

from pipeline.config.overrides import quote
from pipeline.errors import RunError
from pipeline.sweep.jobs import Job
from pipeline.sweep.task import TrialTask
from pipeline.training.machine import allowed_cores

TICK_SECONDS = 1


class Batches:
    def __init__(self, context: HydraContext, master: DictConfig) -> None:
        self._context, self._master = context, master
        self._launcher = master.hydra.launcher._target_.rpartition(".")[2]
        self.size: int | None = None
        self.keeps_terminal = self._launcher == "BasicLauncher"
        self.is_remote = self._launcher not in ("BasicLauncher", "JoblibLauncher", "LocalLauncher")

    def fit(self, task: TrialTask, count: int) -> TrialTask:
        """Shares out this machine's cores, where the trials run on it."""
        cores, at_a_time = allowed_cores(), None
        if self._launcher == "JoblibLauncher":
            n_jobs = self._master.hydra.launcher.n_jobs
            at_a_time = n_jobs if n_jobs > 0 else max(1, cores + 1 + n_jobs)
        elif self._launcher == "LocalLauncher":  # submitit's, which starts a whole batch at once.
            at_a_time = self.size = self.size or cores
        return dataclasses.replace(
            task,
            threads=at_a_time and max(1, cores // min(at_a_time, count)),
            in_process=self.keeps_terminal,
            sweep_pid=None if self.is_remote else os.getpid(),
        )

    def run(
        self, task: TrialTask, jobs: Iterable[Job], count: int, tick: Callable[[], None]
    ) -> Generator[Job]:
        task, waiting = self.fit(task, count), iter(jobs)
        launcher = Plugins.instance().instantiate_launcher(self._context, task, self._master)
        while batch := list(itertools.islice(waiting, 1 if self.keeps_terminal else self.size)):
            # A launcher numbers its jobs in a row, and those of a resumed sweep have gaps.
            pinned = [[*j.overrides, f"hydra.sweep.subdir={quote(j.folder)}"] for j in batch]
            with _ticking((lambda: None) if self.keeps_terminal else tick):
                try:
                    outcomes = launcher.launch(pinned, batch[0].number)
                except Exception as error:
                    raise RunError(f"The launcher failed: {str(error).strip()}") from error
            for outcome in outcomes:
                # A trial's own failure is in its folder; any other would be lost.
                error_value = outcome._return_value
                if outcome.status is JobStatus.FAILED and not isinstance(error_value, RunError):
                    raise error_value
            yield from batch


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
