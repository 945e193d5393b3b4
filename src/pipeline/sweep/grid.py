"""What decides a sweep's trials: it is asked for jobs, and told how they ended.

Sweeps whose points are all known at the start: a grid, or a list.
"""

import functools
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


class Sweeper(ABC):
    examples: list[TrialJob]
    """Jobs that stand for all the others in the checks before training. At least one."""
    trials: list[TrialRecord]
    """Those that count for this command, as far as they are known."""
    remaining: int
    """How many jobs it expects to hand out."""
    total: int
    """The whole sweep's trials. Threads are shared out by it, so a resume gets the same."""
    export = "none"
    batch_size: int | None = None
    """How many processes a launcher that works in batches is given at a time."""
    pruner: PrunerSpec | None = None

    @abstractmethod
    def ask(self, count: int) -> list[TrialJob]:
        """The next jobs, each entered in the sweep's folder; none at the end.

        `count` is how many could start now, and only a hint.
        """

    @abstractmethod
    def tell(self, trial: TrialRecord) -> None:
        """A trial that was asked for has ended."""

    @abstractmethod
    def has_succeeded(self) -> bool:
        """Decides the exit status, once every trial has ended."""


CHUNK = 200
"""Points composed at a time. All of a large grid would take minutes."""


class Grid(Sweeper):
    """A point is known by its overrides, or by its config when it is spelled another way."""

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

    def tell(self, trial: TrialRecord) -> None:
        """The points do not depend on the results."""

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
                # Values that are valid apart need not be so together, and others are training.
                warn(f"skipping a point. {error}")
                self._skipped = True
        return jobs

    def _jobs_for(self, point: Sequence[str]) -> list[TrialJob]:
        """None if the folder has its outcome."""
        job = None
        if not (trial := self._kept(self._by_spelling.get(_spelling(point)))):
            job = self._maker.job(point, self._folder.next_number)
            if not (trial := self._kept(self._by_identity.get(identity := job.identity()))):
                trial = self._by_identity[identity] = self._folder.add(job)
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
        """Old trials that had not begun are dropped, unless the first chunk holds them."""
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
