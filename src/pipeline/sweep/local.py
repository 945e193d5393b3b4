"""The local launcher: a parent that has paid for imports and data forks a process per trial."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path

from hydra.core.utils import JobReturn, JobStatus, run_job
from hydra.types import HydraContext
from omegaconf import DictConfig

from pipeline.config.compose import as_current
from pipeline.config.sweeping import LocalOptions
from pipeline.console import say
from pipeline.errors import RunError, UserError
from pipeline.machine import allowed_cores
from pipeline.plugin.data import Data
from pipeline.record.folder import RunFolder
from pipeline.sweep.jobs import Job, JobComposer, read_options
from pipeline.sweep.preload import DataCache, import_training
from pipeline.sweep.slots import Slot, Slots, visible_gpus
from pipeline.sweep.task import TrialTask, objective_of, record_end
from pipeline.sweep.worker import LOG_FILE, Worker, explain_exit
from pipeline.training.signals import Signals


@dataclasses.dataclass
class _Running:
    job: Job
    slot: Slot
    worker: Worker


class LocalPool:
    def __init__(
        self, context: HydraContext, master: DictConfig, composer: JobComposer, signals: Signals
    ) -> None:
        self._options = read_options(LocalOptions, master, "hydra.launcher")
        self._context, self._composer, self._signals = context, composer, signals
        self._path = Path(master.hydra.sweep.dir).absolute()
        self._running: list[_Running] = []
        self.data = DataCache()

    def run(
        self, task: TrialTask, jobs: Iterable[Job], total: int, tick: Callable[[], None]
    ) -> Generator[Job]:
        """Yields each job as it ends. Draws the next as late as it can, for a search to learn."""
        slots = Slots(self._options, total, allowed_cores(), visible_gpus())
        try:
            for job in jobs:
                while not (slot := slots.take(job.config)):
                    yield from self._collect(task, slots, tick)
                self._start(dataclasses.replace(task, cores=slot.cores), job, slot)
                while not slots.may_have_room(job.config):
                    yield from self._collect(task, slots, tick)
            while self._running:
                yield from self._collect(task, slots, tick)
        finally:
            self._stop(task)

    def _start(self, task: TrialTask, job: Job, slot: Slot) -> None:
        data: Data | None = None
        with contextlib.suppress(UserError):  # The trial meets it too, and records it.
            data = self.data.get(job.config)
        folder = RunFolder(self._path / job.folder)

        def train(_settings: DictConfig) -> float | None:
            task.train(job.config, folder, data)
            return objective_of(folder)

        def work() -> None:
            if slot.hides_other_gpus:
                os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(slot.gpus)
            composed = self._composer.compose(job.overrides, job.number)
            composed.hydra.sweep.subdir = job.folder
            if _needs_run_job(composed.hydra):
                run_job(train, composed, "hydra.sweep.dir", "hydra.sweep.subdir", self._context)
            else:
                composed.hydra.runtime.output_dir = str(folder.path)
                with as_current(composed):
                    task.train(job.config, folder, data)

        with self._signals.held():  # A worker that is not on the list would never be stopped.
            self._running.append(_Running(job, slot, Worker(work, folder.path / LOG_FILE)))
        self._signals.raise_if_received()

    def _collect(self, task: TrialTask, slots: Slots, tick: Callable[[], None]) -> Generator[Job]:
        tick()
        Worker.wait(running.worker for running in self._running)
        for running in [running for running in self._running if not running.worker.is_alive()]:
            slots.release(running.slot)
            self._close(task, running)
            yield running.job

    def _close(self, task: TrialTask, running: _Running, asked_to_stop: bool = False) -> None:
        self._running.remove(running)
        code = running.worker.close()
        config = dataclasses.replace(task, cores=running.slot.cores).adapted(running.job.config)
        folder = RunFolder(self._path / running.job.folder)
        record_end(folder, config, None if asked_to_stop else explain_exit(code))

    def _stop(self, task: TrialTask) -> None:
        try:
            for running in self._running:
                running.worker.send(signal.SIGTERM)
            if self._running:
                say("Saving the trials that are under way. Ctrl-C again stops them at once.")
            while alive := [r.worker for r in self._running if r.worker.is_alive()]:
                Worker.wait(alive)
        finally:
            for running in self._running:
                running.worker.send(signal.SIGKILL)
            for running in list(self._running):
                self._close(task, running, asked_to_stop=True)


def _needs_run_job(hydra: DictConfig) -> bool:
    """It copies the config four times, which is a tenth of a small trial, so only if asked."""
    asked = (hydra.callbacks, hydra.output_subdir, hydra.job.env_set, hydra.verbose)
    return any(asked) or any(hydra.job_logging.get(key) for key in ("root", "loggers"))


def launch_batch(
    context: HydraContext,
    master: DictConfig,
    task: TrialTask,
    batch: Sequence[Sequence[str]],
    first_number: int,
) -> list[JobReturn]:
    """Hydra's launcher interface."""
    composer = JobComposer(context.config_loader, master)
    pool = LocalPool(context, master, composer, Signals())
    jobs = [composer.job(overrides, number) for number, overrides in enumerate(batch, first_number)]
    import_training(jobs[0].config)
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
