"""The task function that Hydra's other launchers call, here or on a cluster."""

import contextlib
import os
import secrets
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import filter_overrides
from omegaconf import DictConfig

from pipeline import processes
from pipeline.config.resolve import resolve
from pipeline.config.trials import TrialComposer
from pipeline.credentials import hide_credentials
from pipeline.machine import die_with_parent, launched_ranks, tune_process
from pipeline.plugin.registry import project_on_path
from pipeline.sweep.concealment import Concealer, rewrite
from pipeline.sweep.jobs import TrialJob
from pipeline.sweep.portable import Portable
from pipeline.sweep.preload import import_training
from pipeline.sweep.task import TrialTask, objective_of

LEASE = ".lease-"


class Point(NamedTuple):
    """A job without its config, whose values may be secret."""

    number: int
    overrides: list[str]
    folder: str


@dataclass(frozen=True)
class LaunchedTask:
    """A launcher may write this to a file, so it holds no secret."""

    task: TrialTask
    master: Portable[DictConfig]
    concealer: Concealer | None = None
    """Only for launchers that write no file. The others' jobs read it from the environment."""
    cores: int | None = None
    """The trial's share of this machine."""
    in_process: bool = False
    """Hydra's basic launcher keeps the terminal, and so a debugger."""
    sweep_pid: int | None = None
    """The trial ends when this process is gone. None on a cluster, whose jobs outlive it."""
    lease: Path | None = None
    """The trial saves and stops when this file is gone, whichever host it is on."""
    others: Portable[Mapping[str, Sequence[Point]]] = Portable({})  # noqa: RUF009
    """The jobs that share a process with Hydra's job, by its folder."""

    def __call__(self, settings: DictConfig) -> float | None:
        with contextlib.chdir(self.task.project), project_on_path():
            try:
                job, *others = self._jobs(settings)
            finally:
                # The launcher stores these with the result, and a preset may hold a password.
                rewrite(settings, hide_credentials)
            jobs = unfinished(self.task, [job, *others])
            if jobs and self.in_process:
                self.task.train(jobs, self.cores)
            elif jobs and not self._is_recalled():
                self._train_in_child(jobs)
        return objective_of(self.task.folder(job))

    def _jobs(self, settings: DictConfig) -> list[TrialJob]:
        """Returns Hydra's job, and then those that share its process."""
        hydra = HydraConfig.get()
        concealer = self.concealer or Concealer.from_environment()
        composer = TrialComposer(self.task.context.config_loader, self.master.value)

        def composed(point: Point) -> TrialJob:
            overrides = [concealer.reveal(text) for text in point.overrides]
            config = resolve(composer.compose(overrides, point.number, point.folder))
            return TrialJob(point.number, overrides, config, point.folder)

        overrides = list(filter_overrides(hydra.overrides.task))
        name = Path(os.path.relpath(hydra.runtime.output_dir, self.task.path)).as_posix()
        if any(concealer.reveal(text) != text for text in overrides):
            job = composed(Point(hydra.job.num, overrides, name))
        else:
            job = TrialJob(hydra.job.num, overrides, resolve(settings, overrides), name)
        return [job, *map(composed, self.others.value.get(name, ()))]

    def _is_recalled(self) -> bool:
        return self.lease is not None and not self.lease.exists()

    def _train_in_child(self, jobs: Sequence[TrialJob]) -> None:
        """The launcher's own worker survives a crash, and can answer a preemption."""
        if os.getppid() == self.sweep_pid:  # joblib's worker, which would idle on for minutes.
            die_with_parent()
        if os.getpid() != self.sweep_pid:
            tune_process()
        import_training(jobs[0].config)
        warned, stopping = [], False
        with self.task.start(jobs, None, self.cores) as child:
            # submitit's own handler would requeue the job at once, with no time for a checkpoint.
            requeue = hasattr(signal, "SIGUSR2") and signal.getsignal(signal.SIGUSR2)
            if callable(requeue):
                signal.signal(signal.SIGUSR2, lambda *_: warned.append(True))
            while child.is_alive():
                if self.sweep_pid and not processes.is_running(self.sweep_pid):
                    os._exit(1)
                if not stopping and (stopping := bool(warned) or self._is_recalled()):
                    child.stop()
                processes.wait([child])
        alone = self.task.to_train_alone(jobs, error := child.error())
        if error and not alone:
            for job in jobs:
                self.task.record_failure(job, error)
        if callable(requeue):
            signal.signal(signal.SIGUSR2, requeue)
            if isinstance(error, KeyboardInterrupt) and not self._is_recalled():
                if warned:
                    signal.raise_signal(signal.SIGUSR2)
                # Slurm stopped it, and will requeue it unless it was cancelled or has a result.
                sys.exit(128 + signal.SIGTERM)
        for job in alone:
            if not self._is_recalled():
                self._train_in_child([job])


def new_lease(sweep: Path) -> Path:
    return sweep / f"{LEASE}{secrets.token_hex(4)}"


def recall_jobs(sweep: Path) -> None:
    """Has the jobs that a killed sweep left on a cluster save and stop."""
    for lease in sweep.glob(f"{LEASE}*"):
        lease.unlink()


def unfinished(task: TrialTask, jobs: Sequence[TrialJob]) -> list[TrialJob]:
    """A job that a cluster starts again may find its work done, or its last start still saving."""
    for folder in map(task.folder, jobs):
        while launched_ranks()[0] == 0 and folder.holds_run() and folder.is_live():
            time.sleep(1)
    return [job for job in jobs if not task.is_done(job)]
