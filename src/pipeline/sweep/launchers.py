"""Hands trials to Hydra's other launchers, which take a batch and return when all of it ends."""

import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from pipeline.compat.hydra import job_error
from pipeline.config.overrides import quote
from pipeline.console import say, warn
from pipeline.errors import RunError
from pipeline.machine import allowed_cores
from pipeline.plugin.config import Config
from pipeline.sweep.concealment import Concealer, rewritten
from pipeline.sweep.executor import Executor, Exit
from pipeline.sweep.jobs import TrialJob
from pipeline.sweep.launched import LaunchedTask, Point, new_lease
from pipeline.sweep.portable import Portable
from pipeline.sweep.space import MAX_TRIALS
from pipeline.sweep.task import TrialTask

TICK_SECONDS = 1


class BatchExecutor(Executor):
    def __init__(self, task: TrialTask, master: DictConfig, total: int, size: int | None) -> None:
        self._task, self._batch = task, list[Sequence[TrialJob]]()
        self.concealer = Concealer()
        self.master = rewritten(master, self.concealer.conceal)
        name, cores = master.hydra.launcher._target_.rpartition(".")[2], allowed_cores()
        self.uses_terminal = name == "BasicLauncher"
        self.is_remote = name not in ("BasicLauncher", "JoblibLauncher", "LocalLauncher")
        self._size = self._at_a_time = 1 if self.uses_terminal else size or MAX_TRIALS
        if name == "JoblibLauncher":
            n_jobs = master.hydra.launcher.n_jobs
            self._at_a_time = n_jobs if n_jobs > 0 else max(1, cores + 1 + n_jobs)
        elif name == "LocalLauncher":  # submitit's, which starts a whole batch at once.
            self._at_a_time = self._size = size or cores
        shares_cores = not (self.is_remote or self.uses_terminal)
        self.task_function = LaunchedTask(
            task,
            Portable(self.master),
            self.concealer if name in ("BasicLauncher", "JoblibLauncher") else None,
            cores=max(1, cores // min(self._at_a_time, total)) if shares_cores else None,
            in_process=self.uses_terminal,
            sweep_pid=None if self.is_remote else os.getpid(),
        )
        self._lease = new_lease(task.path)

    def capacity(self, config: Config) -> int:
        # A cluster does not say, and each of its jobs is slow to start: it gets full stacks.
        return 1 if self.is_remote else min(self._at_a_time, self._size)

    def has_room(self, config: Config) -> bool:
        return len(self._batch) < self._size

    def submit(self, jobs: Sequence[TrialJob]) -> None:
        self._batch.append(jobs)

    def poll(self, tick: Callable[[], None]) -> list[Exit]:
        self._lease.touch()
        with _ticking((lambda: None) if self.uses_terminal else tick):
            self._launch()
        ended, self._batch = self._batch, []
        return [Exit(jobs) for jobs in ended]

    def cancel(self) -> list[Exit]:
        self._lease.unlink(missing_ok=True)
        self._wait_for_batch(say, "Saving the trials that are under way.")
        return []

    def _launch(self) -> None:
        batch = [[self._concealed(job) for job in jobs] for jobs in self._batch]
        firsts = [points[0] for points in batch]
        others = {points[0].folder: points[1:] for points in batch if points[1:]}
        task = dataclasses.replace(self.task_function, lease=self._lease, others=Portable(others))
        launcher = Plugins.instance().instantiate_launcher(self._task.context, task, self.master)
        # A launcher numbers its jobs in a row, and those of a resumed sweep have gaps.
        pinned = [[*job.overrides, f"hydra.sweep.subdir={quote(job.folder)}"] for job in firsts]
        try:
            with self.concealer.in_environment():
                outcomes = launcher.launch(pinned, firsts[0].number)
        except Exception as error:
            # submitit gives up at the first job that is lost, while the others train on.
            self._wait_for_batch(warn, "the launcher has lost a job. Waiting for the others.")
            raise RunError(f"The launcher failed: {str(error).strip()}") from error
        for fault in map(job_error, outcomes):
            # A trial's own failure is in its folder; any other would be lost.
            if fault and not isinstance(fault, RunError):
                raise fault

    def _concealed(self, job: TrialJob) -> Point:
        overrides = [self.concealer.conceal(text) for text in job.overrides]
        return Point(job.number, overrides, job.folder)

    def _wait_for_batch(self, tell: Callable[[str], None], message: str) -> None:
        folders = [self._task.folder(job) for jobs in self._batch for job in jobs]

        def any_live() -> bool:
            return any(folder.holds_run() and folder.is_live() for folder in folders)

        if any_live():
            tell(message)
        while any_live():
            time.sleep(TICK_SECONDS)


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
