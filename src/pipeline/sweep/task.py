"""Hydra's task function: trains a trial's folder, or resumes it, under any launcher."""

from __future__ import annotations

import contextlib
import hashlib
import multiprocessing.connection
import os
import signal
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import filter_overrides
from omegaconf import DictConfig

from pipeline import tracking
from pipeline.config.overrides import quote
from pipeline.config.settings import Config, TrackingOptions
from pipeline.config.validate import validate
from pipeline.errors import RunError, UserError
from pipeline.record.files import without_credentials
from pipeline.record.folder import RunFolder
from pipeline.record.result import Result
from pipeline.sweep.preload import import_training
from pipeline.sweep.pruning import PrunerSpec
from pipeline.sweep.ranking import label, point_of
from pipeline.sweep.worker import LOG_FILE, Worker, explain_exit, handling

if TYPE_CHECKING:
    from pipeline.plugin.data import Data


@dataclass(frozen=True)
class TrialTask:
    """It is pickled, and may be called in a process that knows nothing else of the sweep."""

    project: Path
    varying: tuple[str, ...] = ()
    """The keys that name a trial in MLflow."""
    export: bool = False
    pruner: PrunerSpec | None = None
    threads: int | None = None
    in_process: bool = False
    """Hydra's basic launcher keeps the terminal, and so a debugger."""
    sweep_pid: int | None = None
    """The trial stops when this process is gone. A cluster's jobs outlive the sweep."""

    def __call__(self, settings: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        folder = RunFolder(hydra.runtime.output_dir)
        # A requeued job may find its work done.
        if not (folder.holds_run() and folder.read_result().status in ("finished", "pruned")):
            with contextlib.chdir(self.project):
                config = validate(settings, filter_overrides(hydra.overrides.task))
                if self.in_process:
                    self.train(config, folder)
                else:
                    self._train_in_fork(config, folder)
        return objective_of(folder)

    def train(self, config: Config, folder: RunFolder, data: Data | None = None) -> None:
        from pipeline import run

        config, pruner = self.adapted(config), self.pruner
        if pruner:
            point = hashlib.sha256(point_of(config.overrides).encode()).hexdigest()[:16]
            pruner = pruner.model_copy(update={"point": point})
        try:
            if folder.holds_run():
                uri = uri_override(config.tracking)
                run.resume(folder, uri, data=data, pruner=pruner, export=self.export)
            else:
                run.train(config, folder.path, data=data, pruner=pruner, export=self.export)
        except Exception as error:
            is_explained = isinstance(error, UserError | RunError)
            message = str(error) if is_explained else f"{type(error).__name__}: {error}"
            print(f"error: {error}" if is_explained else traceback.format_exc(), flush=True)
            record_end(folder, config, message)

    def adapted(self, config: Config) -> Config:
        """With the thread share and the MLflow name, unless the user has set them."""
        threads = config.trainer.threads or self.threads
        name = config.tracking.run_name or label(config.overrides, self.varying) or None
        return config.model_copy(
            update={
                "trainer": config.trainer.model_copy(update={"threads": threads}),
                "tracking": config.tracking.model_copy(update={"run_name": name}),
            }
        )

    def _train_in_fork(self, config: Config, folder: RunFolder) -> None:
        """The launcher's own worker survives a crash, and can answer a preemption."""
        import_training(config)
        worker = Worker(lambda: self.train(config, folder), folder.path / LOG_FILE)
        preempted = []

        def on_preemption(number: int, _frame: Any) -> None:
            preempted.append(number)
            worker.send(signal.SIGTERM)

        # submitit's own handler would requeue the job at once, with no time for a checkpoint.
        by_submitit = callable(signal.getsignal(signal.SIGUSR2))
        try:
            with handling({signal.SIGUSR2: on_preemption} if by_submitit else {}):
                while worker.is_alive():
                    multiprocessing.connection.wait([worker.sentinel], 0.5)
                    if self.sweep_pid and not _is_running(self.sweep_pid):
                        os._exit(1)
        finally:
            code = worker.close()
        record_end(folder, self.adapted(config), None if preempted else explain_exit(code))
        if preempted:
            signal.raise_signal(signal.SIGUSR2)


def uri_override(options: TrackingOptions) -> list[str]:
    """Gives a stored run back the credentials that config.yaml leaves out."""
    uri = options.uri or ""
    return [f"tracking.uri={quote(uri)}"] if uri != without_credentials(uri) else []


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def record_end(folder: RunFolder, config: Config, error: str | None) -> None:
    """Ends a run that could not end itself: as failed, or with no error as interrupted."""
    if folder.holds_run():
        status = folder.read_result().status
        if status not in ("running", "interrupted") or folder.is_live():
            return
        if error is None and status == "interrupted":
            return
    elif error is None:
        return
    else:
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.write_config(config)
        begun = Result(started_at=time.time(), project=str(Path.cwd()))
        folder.write_result(begun.model_copy(update={"overrides": list(config.overrides)}))
    folder.update(status="failed" if error else "interrupted", error=error, ended_at=time.time())
    tracking.update(folder, config.tracking)


def objective_of(folder: RunFolder) -> float | None:
    """Raises for a trial that did not end well, which is how Hydra's callbacks learn of it."""
    result = folder.read_result() if folder.holds_run() else Result(status="interrupted")
    if result.status not in ("finished", "pruned"):
        raise RunError(f"{folder}: {result.error or result.status}")
    return result.objective
