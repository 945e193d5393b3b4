"""Trains or resumes trials, in whichever process an executor has chosen."""

import contextlib
import copy
import hashlib
import json
import os
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from hydra.core.utils import run_job
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, read_write

from pipeline.core.compat.hydra import as_current, needs_run_job
from pipeline.core.config.overrides import quote
from pipeline.core.credentials import (
    HIDDEN,
    hide_credentials,
    replace_credentials,
    without_credentials,
)
from pipeline.core.errors import RunError, UserError
from pipeline.core.machine import hide_gpus, launched_ranks
from pipeline.core.plugin.config import Config, TrackingOptions
from pipeline.core.plugin.data import Data
from pipeline.core.processes import Child
from pipeline.store import tracking
from pipeline.store.folder import LOG_FILE, RunFolder
from pipeline.store.lineage import SweepPins
from pipeline.store.result import Result
from pipeline.store.trace import Trace, current_trace
from pipeline.store.trust import trusted_folder, trusting
from pipeline.sweep.folder import TrialJob
from pipeline.sweep.preload import DataCache, Portable
from pipeline.sweep.pruning import PrunerSpec
from pipeline.sweep.ranking import key_of, label, point_of
from pipeline.sweep.trunks import start_from_trunk

if TYPE_CHECKING:
    from pipeline.run import RunJob

VARIABLE = "PIPELINE_URL_CREDENTIALS"
_MARK = re.compile(rf"{re.escape(HIDDEN)}(\d+){re.escape(HIDDEN)}")
# Hydra's other keys set up the launcher itself, which needs them as they are.
_HYDRA_KEYS_THAT_REPEAT_SETTINGS = {
    "overrides": "task",
    "job": "override_dirname",
    "sweeper": "params",
}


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
    pins: SweepPins = field(default_factory=SweepPins)
    """They are applied again in each job, since Hydra's launchers compose its config anew."""
    trusted: Path | None = field(default_factory=trusted_folder)
    """What --trust allowed. A launcher's processes may not inherit the environment."""
    trunks: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each trial that shares its first steps, the shorter trials that it may go on from."""
    trace: Trace | None = field(default_factory=current_trace)
    """Where a workflow's stage notes what its processes read and import."""

    def folder(self, job: TrialJob) -> RunFolder:
        return RunFolder(self.path / job.folder)

    def is_done(self, job: TrialJob) -> bool:
        folder = self.folder(job)
        return folder.holds_run() and folder.read_result().is_done

    def is_any_running(self, jobs: Iterable[TrialJob]) -> bool:
        return any(folder.holds_run() and folder.is_live() for folder in map(self.folder, jobs))

    def to_train_alone(
        self, jobs: Sequence[TrialJob], error: BaseException | None
    ) -> list[TrialJob]:
        """Returns the unfinished jobs of a crashed stack. Alone, only the one at fault fails."""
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
            if jobs[0].config.trainer.rules_out_gpus():
                hide_gpus()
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
        """Trains the jobs in this process. `cores` is its share of the machine."""
        from pipeline import run

        if self.trace:
            self.trace.follow()
        jobs = [replace(job, config=self.pins.apply(job.config)) for job in jobs]
        if data is None and len(jobs) > 1:  # Only trials with the same Data object are batched.
            with contextlib.suppress(UserError):  # Each trial meets the error, and records it.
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
        runs = [self._on_trunk(job, each) for job, each in zip(jobs, runs, strict=True)]
        if len(runs) > 1:
            with trusting(self.trusted):
                list(run.train_together(runs))
            return
        try:
            with trusting(self.trusted):
                run.execute(runs[0])
        except Exception as error:  # Whatever a trial raises, the sweep goes on.
            is_explained = isinstance(error, UserError | RunError)
            text = f"error: {error}" if is_explained else traceback.format_exc()
            print(jobs[0].config.hide(text), flush=True)
            self.record_failure(jobs[0], error)

    def _on_trunk(self, job: TrialJob, run: "RunJob") -> "RunJob":
        if job.folder not in self.trunks:
            return run
        with trusting(self.trusted):
            start_from_trunk(run.config, self.path, job.folder, self.trunks[job.folder])
        return replace(run, config=run.config.with_lineage(keeps_trunk=True))

    def record_failure(self, job: TrialJob, error: BaseException) -> None:
        """Marks a trial as failed, if its own process could not."""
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
    # A trial takes no more threads than a run alone would.
    threads = max(1, min(cores // max(1, config.trainer.process_count()), torch.get_num_threads()))
    trainer = config.trainer.model_copy(update={"threads": threads})
    return config.model_copy(update={"trainer": trainer})


def _credentials(job: TrialJob) -> list[str]:
    """Returns the overrides that give a stored run the credentials that config.yaml leaves out."""
    typed = [t for t in job.overrides if hide_credentials(t) != t and key_of(t) != "tracking.uri"]
    return [*typed, *uri_override(job.config.tracking)]


def uri_override(options: TrackingOptions) -> list[str]:
    uri = options.uri or ""
    return [f"tracking.uri={quote(uri)}"] if uri != without_credentials(uri) else []


def objective_of(folder: RunFolder) -> float | None:
    """Returns a trial's objective. It raises for a failure, so that Hydra's callbacks see it."""
    result = folder.read_result() if folder.holds_run() else Result(status="interrupted")
    if not result.is_complete:
        raise RunError(f"{folder}: {result.error or result.status}")
    return result.objective


@dataclass
class Concealer:
    """Replaces the credentials in URLs with numbered marks, and puts them back.

    Hydra's launchers and sweepers write configs to files, so they get only the marks. A job on a
    cluster finds what the marks stand for in its environment.
    """

    secrets: list[str] = field(default_factory=list)

    @classmethod
    def from_environment(cls) -> Self:
        return cls(json.loads(os.environ.get(VARIABLE, "[]")))

    def conceal(self, text: str) -> str:
        def mark(secret: str) -> str:
            if secret not in self.secrets:
                self.secrets.append(secret)
            return f"{HIDDEN}{self.secrets.index(secret)}{HIDDEN}"

        return replace_credentials(text, mark)

    def reveal(self, text: str) -> str:
        def secret(mark: re.Match[str]) -> str:
            if int(mark[1]) >= len(self.secrets):
                raise RunError(
                    f"The credentials in {text} did not reach this job. Have the launcher pass "
                    "on the sweep's environment."
                )
            return self.secrets[int(mark[1])]

        return _MARK.sub(secret, text)

    @contextlib.contextmanager
    def in_environment(self) -> Iterator[None]:
        os.environ[VARIABLE] = json.dumps(self.secrets)
        try:
            yield
        finally:
            del os.environ[VARIABLE]


def rewritten(config: DictConfig, change: Callable[[str], str]) -> DictConfig:
    """Returns a copy in which `change` has been applied to the text of every setting."""
    result = copy.deepcopy(config)
    rewrite(result, change)
    return result


def rewrite(config: DictConfig, change: Callable[[str], str]) -> None:
    written: Any = OmegaConf.to_container(config)
    hydra = written.pop("hydra", {})
    written["hydra"] = {
        node: {key: hydra[node][key]}
        for node, key in _HYDRA_KEYS_THAT_REPEAT_SETTINGS.items()
        if key in hydra.get(node, {})
    }
    _rewrite_node(config, written, change)


def _rewrite_node(node: Any, written: Any, change: Callable[[str], str]) -> None:
    """`written` is the node as plain data, whose interpolations have not been resolved."""
    for key, value in written.items() if isinstance(written, dict) else enumerate(written):
        if isinstance(value, str) and change(value) != value:
            with read_write(node):
                node[key] = change(value)
        elif isinstance(value, dict | list) and value:
            _rewrite_node(node[key], value, change)
