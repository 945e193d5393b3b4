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

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import filter_overrides
from omegaconf import DictConfig

from pipeline import processes
from pipeline.config.resolve import resolve
from pipeline.machine import die_with_parent, launched_ranks, tune_process
from pipeline.plugin.registry import project_on_path
from pipeline.sweep.jobs import Job
from pipeline.sweep.portable import Portable
from pipeline.sweep.preload import import_training
from pipeline.sweep.task import TrialTask, objective_of

LEASE = ".lease-"


@dataclass(frozen=True)
class LaunchedTask:
    task: TrialTask
    cores: int | None = None
    """The trial's share of this machine."""
    in_process: bool = False
    """Hydra's basic launcher keeps the terminal, and so a debugger."""
    sweep_pid: int | None = None
    """The trial ends when this process is gone. None on a cluster, whose jobs outlive it."""
    lease: Path | None = None
    """The trial saves and stops when this file is gone, whichever host it is on."""
    others: Portable[Mapping[str, Sequence[Job]]] = Portable({})  # noqa: RUF009
    """The jobs that share a process with Hydra's job, by its folder."""

    def __call__(self, settings: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        overrides = list(filter_overrides(hydra.overrides.task))
        name = Path(os.path.relpath(hydra.runtime.output_dir, self.task.path)).as_posix()
        with contextlib.chdir(self.task.project), project_on_path():
            job = Job(hydra.job.num, overrides, resolve(settings, overrides), name)
            jobs = unfinished(self.task, [job, *self.others.value.get(name, ())])
            if jobs and self.in_process:
                self.task.train(jobs, self.cores)
            elif jobs and not self._is_recalled():
                self._train_in_child(jobs)
        return objective_of(self.task.folder(job))

    def _is_recalled(self) -> bool:
        return self.lease is not None and not self.lease.exists()

    def _train_in_child(self, jobs: Sequence[Job]) -> None:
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


def unfinished(task: TrialTask, jobs: Sequence[Job]) -> list[Job]:
    """A job that a cluster starts again may find its work done, or its last start still saving."""
    for folder in map(task.folder, jobs):
        while launched_ranks()[0] == 0 and folder.holds_run() and folder.is_live():
            time.sleep(1)
    return [job for job in jobs if not task.is_done(job)]
