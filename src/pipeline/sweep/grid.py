"""Sweeps whose points are all known at the start: a grid, or a list."""

import functools
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress

from pipeline.errors import UserError
from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.jobs import Job, JobMaker
from pipeline.sweep.ranking import settings_of, varying_keys
from pipeline.sweep.summary import Trial
from pipeline.sweep.sweeper import Sweeper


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
        self._ready = self._plan()
        for trial in self._old:
            if trial.status == "pending" and trial.folder not in self._planned:
                del folder.trials[trial.folder]
        self.examples = self._ready or [maker.job(points[0])]
        self.remaining = len(self._ready)
        self.total = len({trial.folder for trial in self.trials})

    def ask(self, count: int) -> list[Job]:
        jobs, self._ready = self._ready, []
        return jobs

    def tell(self, trial: Trial) -> None:
        """The points do not depend on the results."""

    def has_succeeded(self) -> bool:
        # In a list, a failed trial is a result like any other.
        is_list = self._folder.summary.kind == "list"
        return is_list or all(trial.status == "finished" for trial in self.trials)

    def _plan(self) -> list[Job]:
        jobs: list[Job] = []
        while self._points:
            point, job = self._points.popleft(), None
            if not (trial := self._by_spelling.get(_spelling(point))):
                job = self._maker.job(point, self._folder.next_number)
                if not (trial := self._by_identity.get(identity := job.identity())):
                    trial = self._by_identity[identity] = self._folder.add(job)
            trial.overrides = list(point)
            self.trials.append(trial)
            is_wanted = not trial.is_done or trial.failure_kind in self._retried
            if is_wanted and trial.folder not in self._planned:
                self._planned.add(trial.folder)
                if job is None or job.folder != trial.folder:
                    job = self._maker.job(point, trial.number, trial.folder)
                jobs.append(job)
        return jobs

    @functools.cached_property
    def _by_identity(self) -> dict[str, Trial]:
        known = {}
        for trial in self._old:
            with suppress(UserError):  # Its preset or its plugin may be gone.
                known[self._maker.job(trial.overrides, trial.number).identity()] = trial
        return known


def _spelling(overrides: Sequence[str]) -> str:
    return repr(sorted(settings_of(overrides).items()))
