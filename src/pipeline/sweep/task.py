"""Hydra's task function: trains a trial's folder, or resumes it, under any launcher."""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import filter_overrides
from omegaconf import DictConfig

from pipeline import tracking
from pipeline.config.overrides import quote
from pipeline.config.settings import Config, TrackingOptions
from pipeline.config.validate import validate
from pipeline.errors import RunError, UserError
from pipeline.machine import die_with_parent, launched_ranks
from pipeline.record.files import without_credentials
from pipeline.record.folder import RunFolder
from pipeline.record.result import Result
from pipeline.sweep.preload import import_training
from pipeline.sweep.pruning import PrunerSpec
from pipeline.sweep.ranking import label, point_of
from pipeline.sweep.summary import DONE
from pipeline.sweep.worker import LOG_FILE, Worker, explain_exit

if TYPE_CHECKING:
    from pipeline.plugin.data import Data


@dataclass(frozen=True)
class TrialTask:
    """It is pickled, and may be called in a process that knows nothing else of the sweep."""

    project: Path
    varying: tuple[str, ...] = ()
    """The keys that name a trial in MLflow."""
    sweep_name: str | None = None
    """A tracking.run_name that all trials share names their parent."""
    export: bool = False
    pruner: PrunerSpec | None = None
    cores: int | None = None
    """The trial's share of this machine."""
    in_process: bool = False
    """Hydra's basic launcher keeps the terminal, and so a debugger."""
    sweep_pid: int | None = None
    """The trial ends when this process is gone. None on a cluster, whose jobs outlive it."""
    lease: Path | None = None
    """The trial saves and stops when this file is gone, whichever host it is on."""

    def __call__(self, settings: DictConfig) -> float | None:
        hydra = HydraConfig.get()
        folder = RunFolder(hydra.runtime.output_dir)
        # A recalled job of an earlier start may still be saving.
        while launched_ranks()[0] == 0 and folder.is_live():
            time.sleep(1)
        # A requeued job may find its work done.
        is_done = folder.holds_run() and folder.read_result().status in DONE
        if not (is_done or self._is_recalled()):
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
        import torch

        threads = config.trainer.threads
        if self.cores and not threads:  # No more than a run alone would take.
            share = self.cores // max(1, config.trainer.process_count())
            threads = max(1, min(share, torch.get_num_threads()))
        name = config.tracking.run_name
        if name in (None, self.sweep_name):
            name = label(config.overrides, self.varying) or name
        return config.model_copy(
            update={
                "trainer": config.trainer.model_copy(update={"threads": threads}),
                "tracking": config.tracking.model_copy(update={"run_name": name}),
            }
        )

    def _is_recalled(self) -> bool:
        return self.lease is not None and not self.lease.exists()

    def _train_in_fork(self, config: Config, folder: RunFolder) -> None:
        """The launcher's own worker survives a crash, and can answer a preemption."""
        if os.getppid() == self.sweep_pid:  # joblib's worker, which would idle on for minutes.
            die_with_parent()
        import_training(config)
        worker = Worker(lambda: self.train(config, folder), folder.path / LOG_FILE)
        warned, stopping = [], False
        # submitit's own handler would requeue the job at once, with no time for a checkpoint.
        if by_submitit := callable(requeue := signal.getsignal(signal.SIGUSR2)):
            signal.signal(signal.SIGUSR2, lambda *_: warned.append(True))
        try:
            while worker.is_alive():
                if self.sweep_pid and not _is_running(self.sweep_pid):
                    os._exit(1)
                if not stopping and (stopping := bool(warned) or self._is_recalled()):
                    worker.send(signal.SIGTERM)
                Worker.wait([worker])
        finally:
            cause = explain_exit(worker.close())
        record_end(folder, self.adapted(config), cause)
        if by_submitit:
            signal.signal(signal.SIGUSR2, requeue)
            if not (folder.holds_run() and folder.read_result().status in DONE):
                self._hand_back(requeue=bool(warned))

    def _hand_back(self, requeue: bool) -> None:
        if self._is_recalled():
            return
        if requeue:
            signal.raise_signal(signal.SIGUSR2)
        # Slurm stopped it, and will requeue it unless it was cancelled. A result would say: done.
        sys.exit(128 + signal.SIGTERM)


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
    status = folder.read_result().status if folder.holds_run() else None
    if status in DONE or (error is None and status != "running") or launched_ranks()[0] > 0:
        return
    with contextlib.suppress(UserError):  # Another process has taken it over.
        with folder.owned():
            if status is None:
                begun = Result(started_at=time.time(), project=str(Path.cwd()))
                begun.overrides, begun.objective_name = list(config.overrides), config.objective
                folder.begin(config, begun)
            ending = "failed" if error else "interrupted"
            folder.update(status=ending, error=error, ended_at=time.time())
        tracking.update(folder, config.tracking)


def objective_of(folder: RunFolder) -> float | None:
    """Raises for a trial that did not end well, which is how Hydra's callbacks learn of it."""
    result = folder.read_result() if folder.holds_run() else Result(status="interrupted")
    if result.status not in ("finished", "pruned"):
        raise RunError(f"{folder}: {result.error or result.status}")
    return result.objective
