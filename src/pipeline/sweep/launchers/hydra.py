"""Runs trials through any launcher of Hydra's, such as joblib or submitit for Slurm.

Such a launcher takes a batch of jobs, calls a task function for each, and returns when all have
ended. `BatchExecutor` collects the batch, and `LaunchedTask` is that function.
"""

import contextlib
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import filter_overrides
from omegaconf import DictConfig

from pipeline.core import processes
from pipeline.core.compat.hydra import as_current, job_error
from pipeline.core.config.compose import TrialComposer, resolve
from pipeline.core.config.overrides import quote
from pipeline.core.console import say, warn
from pipeline.core.credentials import hide_credentials
from pipeline.core.errors import RunError
from pipeline.core.machine import allowed_cores, die_with_parent, launched_ranks, tune_process
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.registry import project_on_path
from pipeline.sweep.folder import TrialJob
from pipeline.sweep.launchers.executor import Executor, Exit
from pipeline.sweep.preload import Portable, import_training
from pipeline.sweep.space import MAX_TRIALS
from pipeline.sweep.task import Concealer, TrialTask, objective_of, rewrite, rewritten

LEASE = ".lease-"
TICK_SECONDS = 1
SLURM_ARRAY_TASKS = 1000
"""By default, Slurm refuses an array of over 1,001 tasks."""


class ConcealedJob(NamedTuple):
    """A job without its config, whose values may be secret."""

    number: int
    overrides: list[str]
    folder: str


@dataclass(frozen=True)
class LaunchedTask:
    """The function that the launcher calls. It may be written to a file, so it holds no secret."""

    task: TrialTask
    master: Portable[DictConfig]
    concealer: Concealer | None = None
    """It is set only if the launcher writes no file. Other jobs read it from the environment."""
    cores: int | None = None
    """The trial's share of this machine."""
    in_process: bool = False
    """Hydra's basic launcher keeps the terminal, and so a debugger."""
    sweep_pid: int | None = None
    """The trial ends when this process is gone. None on a cluster, whose jobs outlive it."""
    lease: Path | None = None
    """The trial saves and stops when this file is gone, whichever host it is on."""
    others: Portable[Mapping[str, Sequence[ConcealedJob]]] = Portable({})  # noqa: RUF009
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

        def composed(point: ConcealedJob) -> TrialJob:
            overrides = [concealer.reveal(text) for text in point.overrides]
            config = resolve(composer.compose(overrides, point.number, point.folder))
            return TrialJob(point.number, overrides, config, point.folder)

        overrides = list(filter_overrides(hydra.overrides.task))
        name = Path(os.path.relpath(hydra.runtime.output_dir, self.task.path)).as_posix()
        if any(concealer.reveal(text) != text for text in overrides):
            job = composed(ConcealedJob(hydra.job.num, overrides, name))
        else:
            job = TrialJob(hydra.job.num, overrides, resolve(settings, overrides), name)
        return [job, *map(composed, self.others.value.get(name, ()))]

    def _is_recalled(self) -> bool:
        return self.lease is not None and not self.lease.exists()

    def _train_in_child(self, jobs: Sequence[TrialJob]) -> None:
        """Trains in a child, so that the worker survives a crash and can answer a preemption."""
        if os.getppid() == self.sweep_pid:  # joblib's worker would otherwise idle on for minutes.
            die_with_parent()
        if os.getpid() != self.sweep_pid:
            tune_process()
        import_training(jobs[0].config)
        warned: list[bool] = []
        stopping = False
        with self.task.start(jobs, None, self.cores) as child:
            # submitit's own handler would requeue the job at once, with no time for a checkpoint.
            requeue = hasattr(signal, "SIGUSR2") and signal.getsignal(signal.SIGUSR2)
            if callable(requeue):
                signal.signal(signal.SIGUSR2, lambda *_: warned.append(True))
            while child.is_alive():
                if self.sweep_pid and not processes.is_running(self.sweep_pid):
                    os._exit(1)
                if not stopping and (warned or self._is_recalled()):
                    stopping = True
                    child.stop()
                processes.wait([child])
        error = child.error()
        alone = self.task.to_train_alone(jobs, error)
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
    """Returns the path of a file whose removal tells jobs on any host to save and stop."""
    return sweep / f"{LEASE}{secrets.token_hex(4)}"


def recall_jobs(sweep: Path) -> None:
    """Tells the jobs that a killed sweep left on a cluster to save and stop."""
    for lease in sweep.glob(f"{LEASE}*"):
        lease.unlink()


def unfinished(task: TrialTask, jobs: Sequence[TrialJob]) -> list[TrialJob]:
    """Returns the jobs that still need training, once no earlier process is saving them."""
    while launched_ranks()[0] == 0 and task.is_any_running(jobs):
        time.sleep(1)
    return [job for job in jobs if not task.is_done(job)]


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
        elif name == "SlurmLauncher":
            self._at_a_time = self._size = size or SLURM_ARRAY_TASKS
        shares_cores = not (self.is_remote or self.uses_terminal)
        # A cluster would get fewer and longer jobs, and a debugger several trials at once.
        self.stacks_unasked = shares_cores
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
        # A cluster's size is unknown and its jobs are slow to start, so it gets full stacks.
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
        task = replace(self.task_function, lease=self._lease, others=Portable(others))
        context = self._task.context
        with as_current(self.master):
            launcher = Plugins.instance().instantiate_launcher(context, task, self.master)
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

    def _concealed(self, job: TrialJob) -> ConcealedJob:
        overrides = [self.concealer.conceal(text) for text in job.overrides]
        return ConcealedJob(job.number, overrides, job.folder)

    def _wait_for_batch(self, tell: Callable[[str], None], message: str) -> None:
        jobs = [job for jobs in self._batch for job in jobs]
        if self._task.is_any_running(jobs):
            tell(message)
        while self._task.is_any_running(jobs):
            time.sleep(TICK_SECONDS)


@contextlib.contextmanager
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
