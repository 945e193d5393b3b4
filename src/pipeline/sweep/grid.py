"""The interface of a sweeper, and the sweeper whose points are all known at the start."""

import functools
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress

from pipeline.core.console import say, warn
from pipeline.core.errors import UserError
from pipeline.store.sweep import TrialRecord
from pipeline.sweep.folder import JobMaker, SweepFolder, TrialJob
from pipeline.sweep.pruning import PrunerSpec
from pipeline.sweep.ranking import varied_settings, varying_keys
from pipeline.sweep.space import sample

CHUNK = 200
"""This many points are composed at a time, since all of a large grid would take minutes."""


class Sweeper(ABC):
    """Decides a sweep's trials. It is asked for jobs, and told how each one ended."""

    examples: list[TrialJob]
    """One or more jobs that stand for all the others in the checks before training."""
    trials: list[TrialRecord]
    """The trials that this command asked for, as far as they are known yet."""
    remaining: int
    """How many jobs it expects to hand out."""
    total: int
    """The number of trials in the whole sweep, which decides the threads that each gets."""
    export = "none"
    batch_size: int | None = None
    """How many processes a launcher that works in batches is given at a time."""
    pruner: PrunerSpec | None = None

    @abstractmethod
    def ask(self, count: int) -> list[TrialJob]:
        """Enters the next jobs in the sweep's folder and returns them, or none at the end.

        `count` says how many could start now, and is only a hint.
        """

    def tell(self, trial: TrialRecord) -> None:  # noqa: B027
        """Takes note of a trial that has ended."""

    @abstractmethod
    def has_succeeded(self) -> bool:
        """Decides the exit status, once every trial has ended."""


class Grid(Sweeper):
    """Trains a grid or a list of points, skipping those that the folder already holds.

    A point is recognised by its overrides, or by its config when it is spelled another way.
    """

    def __init__(
        self,
        folder: SweepFolder,
        maker: JobMaker,
        points: Sequence[Sequence[str]],
        retried: Collection[str | None] = (),
    ) -> None:
        """Trials that failed in a way listed in `retried` get another try."""
        if not points:
            raise UserError(f"{folder}: there is no point to run.")
        self._folder, self._maker, self._retried = folder, maker, retried
        self._points, self._old = deque(points), list(folder.trials.values())
        self._by_spelling = {_spelling(trial.overrides): trial for trial in self._old}
        self._planned: set[str] = set()
        maker.varying = varying_keys([*points, *(trial.overrides for trial in self._old)])
        self.trials = []
        self._is_list, self._skipped = folder.summary.kind == "list", False
        if len(points) > CHUNK and not self._is_list:
            say(f"Checking a sample of the {len(points):,} points.")
        self._ready = self._plan(len(points) if self._is_list else CHUNK)
        for trial in self._old:
            if trial.status == "pending" and trial.folder not in self._planned:
                del folder.trials[trial.folder]
        later = list(self._points)
        self.examples = [*self._ready, *(maker.job(later[index]) for index in sample(later))]
        self.examples = self.examples or [maker.job(points[0])]
        self.remaining = len(self._ready) + len(later)
        self.total = len({trial.folder for trial in self.trials}) + len(later)

    def ask(self, count: int) -> list[TrialJob]:
        jobs, self._ready = self._ready, []
        return jobs + self._plan(max(count, CHUNK) - len(jobs), is_late=True)

    def plan_all(self) -> list[TrialJob]:
        """Composes the remaining points now, and returns the jobs that `ask` will hand out."""
        self._ready += self._plan(sys.maxsize, is_late=True)
        return list(self._ready)

    def has_succeeded(self) -> bool:
        is_whole = not self._skipped and all(trial.status == "finished" for trial in self.trials)
        return is_whole or self._is_list  # In a list, a failed trial is a result like any other.

    def _plan(self, count: int, is_late: bool = False) -> list[TrialJob]:
        jobs: list[TrialJob] = []
        while self._points and len(jobs) < count:
            try:
                jobs += self._jobs_for(self._points.popleft())
            except UserError as error:
                if not is_late:
                    raise
                # The sample missed this invalid combination, and other trials are training.
                warn(f"skipping a point. {error}")
                self._skipped = True
        return jobs

    def _jobs_for(self, point: Sequence[str]) -> list[TrialJob]:
        """Returns the point's job in a list, which is empty if the point needs no training."""
        job = None
        trial = self._kept(self._by_spelling.get(_spelling(point)))
        if not trial:
            job = self._maker.job(point, self._folder.next_number)
            identity = job.identity()
            trial = self._kept(self._by_identity.get(identity)) or self._folder.add(job)
            self._by_identity[identity] = trial
        trial.overrides = list(point)
        self.trials.append(trial)
        is_wanted = not trial.is_done or trial.failure_kind in self._retried
        if not is_wanted or trial.folder in self._planned:
            return []
        self._planned.add(trial.folder)
        if job and job.folder == trial.folder:
            return [job]
        return [self._maker.job(point, trial.number, trial.folder)]

    def _kept(self, trial: TrialRecord | None) -> TrialRecord | None:
        """Returns the trial if the folder still lists it. Old pending trials may be dropped."""
        return trial if trial and self._folder.trials.get(trial.folder) is trial else None

    @functools.cached_property
    def _by_identity(self) -> dict[str, TrialRecord]:
        known = {}
        for trial in self._old:
            with suppress(UserError):  # Its preset or its plugin may be gone.
                known[self._maker.job(trial.overrides, trial.number).identity()] = trial
        return known


def _spelling(overrides: Sequence[str]) -> str:
    return repr(sorted(varied_settings(overrides).items()))
