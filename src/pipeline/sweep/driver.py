"""Runs a sweep's trials through its launcher, and keeps the folder and MLflow in step."""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator, Sequence

from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from pipeline import tracking
from pipeline.config.compose import Composer
from pipeline.config.overrides import quote
from pipeline.config.settings import TrackingOptions
from pipeline.config.sweeping import PLUGINS
from pipeline.console import say
from pipeline.errors import UserError
from pipeline.record.folder import RunFolder
from pipeline.sweep.batches import Batches, recall_jobs
from pipeline.sweep.board import Board
from pipeline.sweep.jobs import Job, JobComposer
from pipeline.sweep.ledger import Ledger
from pipeline.sweep.local import LocalPool
from pipeline.sweep.preload import DataCache
from pipeline.sweep.ranking import label, rank, settings_of, varying_keys
from pipeline.sweep.rehearsal import find_mistake
from pipeline.sweep.summary import Trial
from pipeline.sweep.task import TrialTask
from pipeline.training.signals import Signals


class Driver:
    def __init__(
        self, composer: Composer, context: HydraContext, master: DictConfig, ledger: Ledger
    ) -> None:
        self.context, self.master, self.ledger = context, master, ledger
        if master.hydra.job.chdir:
            raise UserError("hydra.job.chdir: a run stays in the project folder, with its plugins.")
        is_per_trial = OmegaConf.is_interpolation(master.tracking, "run_name")
        name = None if is_per_trial else master.tracking.run_name
        self.task = TrialTask(composer.registry.project, sweep_name=name and str(name))
        self.is_resume = False
        self._composer, self._signals = composer, Signals()
        # Each job composes afresh, and must arrive at this folder from anywhere.
        master.hydra.sweep.dir = str(ledger.path)
        master.hydra.overrides.hydra.append(f"hydra.sweep.dir={quote(str(ledger.path))}")
        self._jobs = JobComposer(context.config_loader, master)
        self.pool: LocalPool | Batches = (
            LocalPool(context, master, self._jobs, self._signals)
            if master.hydra.launcher._target_.startswith(PLUGINS)
            else Batches(context, master)
        )

    def job(self, overrides: Sequence[str], number: int | None = None) -> Job:
        """Composes and validates one point."""
        with self._naming(overrides), self._composer.explained(list(overrides)):
            return self._jobs.job(overrides, self.ledger.next_number if number is None else number)

    def job_of(self, trial: Trial) -> Job:
        return dataclasses.replace(self.job(trial.overrides, trial.number), folder=trial.folder)

    def check(self, jobs: Sequence[Job]) -> None:
        """Finds the mistakes that only the data can show, where the data is on this machine."""
        if not jobs or (isinstance(self.pool, Batches) and self.pool.is_remote):
            return
        data = self.pool.data if isinstance(self.pool, LocalPool) else DataCache()
        if mistake := find_mistake(jobs, data):
            with self._naming(mistake[0].overrides):
                raise UserError(mistake[1])

    def name_trials(self, examples: Iterable[Sequence[str]] = ()) -> None:
        points = [*examples, *(trial.overrides for trial in self.ledger.trials.values())]
        self.task = dataclasses.replace(self.task, varying=varying_keys(points))

    def run(self, jobs: Iterable[Job], count: int, total: int) -> None:
        """Returns when each of the `count` jobs has ended. The whole sweep has `total` trials."""
        ledger, board = self.ledger, Board(self.ledger, self.task.varying, count)
        of_total = f" of {total}" if total > count else ""
        say(f"Sweep {RunFolder(ledger.path)}: {count}{of_total} trial(s) to run.")

        def handed_out() -> Iterator[Job]:
            for job in jobs:
                if (trial := ledger.trials[job.folder]).status == "failed":
                    ledger.reopen(trial)
                board.handed_out(trial)
                yield job

        if not count:
            return
        live = not (isinstance(self.pool, Batches) and self.pool.keeps_terminal)
        # Threads are shared out by the total, so that a resume gives the same last digits.
        ending = self.pool.run(self.task, handed_out(), total, board.tick)
        with board.shown(live), contextlib.closing(ending):
            for job in ending:
                ledger.refresh(ledger.trials[job.folder])
                board.ended(ledger.trials[job.folder])

    @contextlib.contextmanager
    def tracked(self, options: TrackingOptions) -> Iterator[None]:
        """The block sets the status; if it does not get that far, the sweep was interrupted."""
        summary = self.ledger.summary
        summary.status, summary.ended_at = "running", None
        summary.started_at = summary.started_at or time.time()
        self.settle()
        recall_jobs(self.ledger.path)
        options = options.model_copy(update={"run_name": self.task.sweep_name})
        with self._signals.handled(), tracking.mirror_group(self.ledger.path, options) as mirror:
            try:
                summary.run_id = mirror.run_id or summary.run_id
                yield
            finally:
                if summary.status == "running":
                    summary.status = "interrupted"
                summary.run_id, summary.ended_at = mirror.run_id or summary.run_id, time.time()
                self.settle()

    def settle(self) -> None:
        """Brings sweep.json up to date with the trials' folders."""
        trials = self.ledger.summary.trials = list(self.ledger.trials.values())
        varying = varying_keys(trial.overrides for trial in trials)
        self.ledger.refresh_all()
        for trial in trials:
            trial.settings = settings_of(trial.overrides, varying)
        rank(self.ledger.summary)
        self.ledger.save()

    @contextlib.contextmanager
    def _naming(self, overrides: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            point = label(overrides, self.task.varying)
            raise UserError(f"{error}\nThis is at the point {point}" if point else error) from error


@dataclasses.dataclass
class SweepContext(HydraContext):
    """What our own sweepers are set up with."""

    driver: Driver
