"""Trains or resumes trials' folders, in whichever process an executor has chosen."""

from __future__ import annotations

import contextlib
import hashlib
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.utils import run_job
from hydra.types import HydraContext
from omegaconf import DictConfig

from pipeline import tracking
from pipeline.compat.hydra import as_current
from pipeline.config.overrides import quote
from pipeline.credentials import hide_credentials, without_credentials
from pipeline.errors import RunError, UserError
from pipeline.machine import launched_ranks
from pipeline.plugin.config import Config, TrackingOptions
from pipeline.processes import Child
from pipeline.record.folder import LOG_FILE, RunFolder
from pipeline.record.lineage import Pins
from pipeline.record.result import Result
from pipeline.record.trust import trusted_folder, trusting
from pipeline.sweep.concealment import rewritten
from pipeline.sweep.jobs import TrialJob
from pipeline.sweep.portable import Portable
from pipeline.sweep.preload import DataCache
from pipeline.sweep.pruning import PrunerSpec
from pipeline.sweep.ranking import key_of, label, point_of

if TYPE_CHECKING:
    from pipeline.plugin.data import Data


@dataclass(frozen=True)
class TrialTask:
    """What all trials of a sweep share. It is pickled for processes that are not forked."""

    project: Path
    path: Path
    """The sweep's folder."""
    context: HydraContext
    sweep_name: str | None = None
    """A tracking.run_name that all trials share names their parent."""
    may_stack: bool = True
    """False where each trial must be a job of Hydra's, with its callbacks and its log."""
    varying: tuple[str, ...] = ()
    """The keys that name a trial in MLflow."""
    export: bool = False
    pruner: PrunerSpec | None = None
    pins: Pins = field(default_factory=Pins)
    """Another launcher composes each job afresh, without them."""
    trusted: Path | None = field(default_factory=trusted_folder)
    """What --trust allowed. A launcher's processes may not inherit the environment."""

    def folder(self, job: TrialJob) -> RunFolder:
        return RunFolder(self.path / job.folder)

    def is_done(self, job: TrialJob) -> bool:
        folder = self.folder(job)
        return folder.holds_run() and folder.read_result().is_done

    def to_train_alone(
        self, jobs: Sequence[TrialJob], error: BaseException | None
    ) -> list[TrialJob]:
        """After a stack's crash each goes on alone, so that only the trial at fault fails."""
        has_crashed = len(jobs) > 1 and isinstance(error, Exception)
        return [job for job in jobs if has_crashed and not self.is_done(job)]

    def start(
        self,
        jobs: Sequence[TrialJob],
        composed: DictConfig | None,
        cores: int | None,
        data: Data | None = None,
        env: Mapping[str, str] = {},
    ) -> Child:
        """Trains in a new process, so that nothing the trials do can reach any others.

        `composed` is the first job's, unless a Hydra launcher has set that job up already.
        """
        first = self.folder(jobs[0])

        def train(_: object) -> float | None:
            self.train(jobs, cores, data)
            return objective_of(first)

        def work(_: object) -> None:
            if composed is None:
                self.train(jobs, cores, data)
            elif needs_run_job(composed):
                with first.inventory.recording():
                    # Hydra's output_subdir and its callbacks write the config to files.
                    hidden = rewritten(composed, hide_credentials)
                    run_job(train, hidden, "hydra.sweep.dir", "hydra.sweep.subdir", self.context)
            else:
                with as_current(composed):
                    self.train(jobs, cores, data)

        return Child(Portable(work), first.inventory.add(first.path / LOG_FILE), env)

    def train(self, jobs: Sequence[TrialJob], cores: int | None, data: Data | None = None) -> None:
        """In this process. `cores` is its share of the machine."""
        from pipeline import run

        jobs = [replace(job, config=self.pins.apply(job.config)) for job in jobs]
        if data is None and len(jobs) > 1:  # Only trials with the same Data object are batched.
            with contextlib.suppress(UserError):  # Each meets it too, and records it.
                data = DataCache().get(jobs[0].config)
        runs = [
            run.RunJob(
                _with_threads(self._named(job.config), cores),
                self.folder(job).path,
                data=data,
                pruner=self._pruner_of(job),
                export=self.export,
                overrides=_credentials(job),
                is_trial=True,
            )
            for job in jobs
        ]
        if len(runs) > 1:
            with trusting(self.trusted):
                list(run.train_together(runs))
            return
        try:
            with trusting(self.trusted):
                run.execute(runs[0])
        except Exception as error:
            is_explained = isinstance(error, UserError | RunError)
            text = f"error: {error}" if is_explained else traceback.format_exc()
            print(jobs[0].config.hide(text), flush=True)
            self.record_failure(jobs[0], error)

    def record_failure(self, job: TrialJob, error: BaseException) -> None:
        """For a trial that could not end itself."""
        folder, config = self.folder(job), self._named(job.config)
        if launched_ranks()[0] == 0 and folder.record_failure(config, error):
            tracking.update(folder, config.tracking, hide=config.hide)

    def _named(self, config: Config) -> Config:
        if config.tracking.run_name not in (None, self.sweep_name):
            return config
        name = label(config.overrides, self.varying) or config.tracking.run_name
        options = config.tracking.model_copy(update={"run_name": name})
        return config.model_copy(update={"tracking": options})

    def _pruner_of(self, job: TrialJob) -> PrunerSpec | None:
        point = hashlib.sha256(point_of(job.overrides).encode()).hexdigest()[:16]
        return self.pruner and self.pruner.model_copy(update={"point": point})


def _with_threads(config: Config, cores: int | None) -> Config:
    import torch

    if config.trainer.threads or not cores:
        return config
    # No more than a run alone would take.
    threads = max(1, min(cores // max(1, config.trainer.process_count()), torch.get_num_threads()))
    trainer = config.trainer.model_copy(update={"threads": threads})
    return config.model_copy(update={"trainer": trainer})


def needs_run_job(composed: DictConfig) -> bool:
    """It copies the config four times, which is a tenth of a small trial, so only if asked."""
    hydra = composed.hydra
    asked = (hydra.callbacks, hydra.output_subdir, hydra.job.env_set, hydra.verbose)
    return any(asked) or any(hydra.job_logging.get(key) for key in ("root", "loggers"))


def _credentials(job: TrialJob) -> list[str]:
    """The overrides that give a stored run back what config.yaml leaves out."""
    typed = [t for t in job.overrides if hide_credentials(t) != t and key_of(t) != "tracking.uri"]
    return [*typed, *uri_override(job.config.tracking)]


def uri_override(options: TrackingOptions) -> list[str]:
    uri = options.uri or ""
    return [f"tracking.uri={quote(uri)}"] if uri != without_credentials(uri) else []


def objective_of(folder: RunFolder) -> float | None:
    """Raises for a trial that did not end well, which is how Hydra's callbacks learn of it."""
    result = folder.read_result() if folder.holds_run() else Result(status="interrupted")
    if not result.is_complete:
        raise RunError(f"{folder}: {result.error or result.status}")
    return result.objective
