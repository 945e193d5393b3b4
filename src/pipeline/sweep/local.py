"""The local launcher: a parent that has paid for imports and data forks a process per trial."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import multiprocessing.connection
import os
import signal
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path

from hydra.core.utils import JobReturn, JobStatus, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig

from pipeline.config.sweeping import LocalOptions
from pipeline.console import say
from pipeline.errors import Interrupted, RunError, UserError
from pipeline.plugin.data import Data
from pipeline.record.folder import RunFolder
from pipeline.sweep.jobs import Job, JobComposer, read_options
from pipeline.sweep.preload import DataCache, import_training
from pipeline.sweep.slots import Slot, Slots, visible_gpus
from pipeline.sweep.task import TrialTask, objective_of, record_end
from pipeline.sweep.worker import LOG_FILE, Worker, explain_exit
from pipeline.training.machine import allowed_cores

TICK_SECONDS = 0.25


@dataclasses.dataclass
class _Running:
    job: Job
    slot: Slot
    worker: Worker


class LocalPool:
    def __init__(self, context: HydraContext, master: DictConfig, composer: JobComposer) -> None:
        self._options = read_options(LocalOptions, master, "hydra.launcher")
        self._context, self._composer = context, composer
        self._path = Path(master.hydra.sweep.dir).absolute()
        self._data = DataCache()
        self._has_imported = False
        self._running: list[_Running] = []

    def check(self, job: Job) -> None:
        """Raises the UserError that the job's data would."""
        if not self._has_imported:
            import_training(job.config)
            self._has_imported = True
        self._data.get(job.config)

    def run(
        self, task: TrialTask, jobs: Iterable[Job], count: int, tick: Callable[[], None]
    ) -> Generator[Job]:
        """Yields each job as it ends. Draws the next as late as it can, for a search to learn."""
        slots = Slots(self._options, count, allowed_cores(), visible_gpus())
        try:
            for job in jobs:
                while not (slot := slots.take(job.config)):
                    yield from self._collect(task, slots, tick)
                self._start(dataclasses.replace(task, threads=slot.threads), job, slot)
                while not slots.may_have_room(job.config):
                    yield from self._collect(task, slots, tick)
            while self._running:
                yield from self._collect(task, slots, tick)
        except BaseException as error:
            self._stop(task, error.signal_number if isinstance(error, Interrupted) else None)
            raise
        finally:
            gc.unfreeze()

    def _start(self, task: TrialTask, job: Job, slot: Slot) -> None:
        data: Data | None = None
        with contextlib.suppress(UserError):  # The trial meets it too, and records it.
            data = self._data.get(job.config)
        composed = self._composer.compose(job.overrides, job.number)
        composed.hydra.sweep.subdir = job.folder
        folder = RunFolder(self._path / job.folder)

        def train(_settings: DictConfig) -> float | None:
            with contextlib.chdir(task.project):
                task.train(job.config, folder, data)
            return objective_of(folder)

        def work() -> None:
            if slot.hides_other_gpus:
                os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(slot.gpus)
            run_job(train, composed, "hydra.sweep.dir", "hydra.sweep.subdir", self._context)

        # The fork's collector would otherwise touch, and so copy, every page of objects.
        gc.freeze()
        self._running.append(_Running(job, slot, Worker(work, folder.path / LOG_FILE)))
        gc.unfreeze()

    def _collect(self, task: TrialTask, slots: Slots, tick: Callable[[], None]) -> Generator[Job]:
        tick()
        self._wait()
        for running in [running for running in self._running if not running.worker.is_alive()]:
            slots.release(running.slot)
            self._close(task, running)
            yield running.job

    def _wait(self) -> None:
        sentinels = [running.worker.sentinel for running in self._running]
        multiprocessing.connection.wait(sentinels, TICK_SECONDS)

    def _close(self, task: TrialTask, running: _Running, asked_to_stop: bool = False) -> None:
        self._running.remove(running)
        code = running.worker.close()
        config = dataclasses.replace(task, threads=running.slot.threads).adapted(running.job.config)
        folder = RunFolder(self._path / running.job.folder)
        record_end(folder, config, None if asked_to_stop else explain_exit(code))

    def _stop(self, task: TrialTask, number: int | None) -> None:
        try:
            for running in self._running:
                running.worker.send(number or signal.SIGTERM)
            if self._running:
                say("Saving the trials that are under way. Ctrl-C again stops them at once.")
            while alive := [r.worker.sentinel for r in self._running if r.worker.is_alive()]:
                multiprocessing.connection.wait(alive, TICK_SECONDS)
        finally:
            for running in self._running:
                running.worker.send(signal.SIGKILL)
            for running in list(self._running):
                self._close(task, running, asked_to_stop=True)


def launch_batch(
    context: HydraContext,
    master: DictConfig,
    task: TrialTask,
    batch: Sequence[Sequence[str]],
    first_number: int,
) -> list[JobReturn]:
    """Hydra's launcher interface."""
    composer = JobComposer(context.config_loader, master)
    pool = LocalPool(context, master, composer)
    jobs = [composer.job(overrides, number) for number, overrides in enumerate(batch, first_number)]
    for job in jobs:
        pool.check(job)
    list(pool.run(task, jobs, len(jobs), lambda: None))
    returns = []
    for job in jobs:
        outcome = JobReturn(job.overrides, working_dir=str(task.project))
        try:
            outcome.return_value = objective_of(RunFolder(Path(master.hydra.sweep.dir, job.folder)))
            outcome.status = JobStatus.COMPLETED
        except RunError as error:
            outcome.return_value, outcome.status = error, JobStatus.FAILED
        returns.append(outcome)
    return returns
