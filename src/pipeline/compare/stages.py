"""Trains what each optimizer's tuning asks for, as two sweeps that grow round by round."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from pipeline.compare.plan import Entry
from pipeline.compare.points import Point
from pipeline.compare.record import Run
from pipeline.compare.tuning import Score, Tuning
from pipeline.config.compose import Composer
from pipeline.config.overrides import parse_override
from pipeline.console import say, short_path
from pipeline.errors import RunError
from pipeline.record.folder import RunFolder
from pipeline.record.result import Result
from pipeline.sweep.start import run_points


@dataclass
class Contest:
    """One optimizer's tuning on one experiment, and the runs that it has had."""

    entry: Entry
    tuning: Tuning
    runs: dict[Point, Run] = field(default_factory=dict)
    results: dict[Point, Result] = field(default_factory=dict)

    def record(self, point: Point, folder: str, result: Result) -> None:
        settings = {o.key_or_group: o.value() for o in map(parse_override, point.overrides)}
        run = self.runs[point] = Run(folder=folder, seed=point.seed, settings=settings)
        self.results[point], self.tuning.scores[point] = result, Score()
        if result.status != "finished" or result.objective is None:
            run.failure = "crashed" if result.failure_kind in ("error", "killed") else "diverged"
            run.error = result.error or "A score is not finite."
            return
        run.validation = result.objective
        objective = result.objective if result.direction == "min" else -result.objective
        loss = result.metrics.get(result.objective_name.partition("/")[0], {}).get(
            "loss", objective
        )
        self.tuning.scores[point] = Score(objective, math.inf if loss is None else loss)

    def needs_run(self, point: Point) -> bool:
        """A rate beyond the limits that the optimizer declares fails without a run."""
        if self.tuning.moves_range and not self.entry.accepts_rate(point.position):
            self.tuning.scores[point] = Score()
        return point not in self.tuning.scores


@dataclass(frozen=True)
class Stages:
    composer: Composer
    path: Path
    launcher: list[str]

    def run(self, contests: Sequence[Contest]) -> None:
        scans = [contest.tuning.scan() for contest in contests]
        self._stage("tuning", "Stage 1: the range of each rate", contests, scans)
        tunings = [contest.tuning.tune() for contest in contests]
        self._stage("seeds", "Stage 2: fresh seeds", contests, tunings)

    def _stage(
        self,
        folder: str,
        title: str,
        contests: Sequence[Contest],
        askers: Sequence[Iterator[list[Point]]],
    ) -> None:
        for number, asked in enumerate(zip_longest(*askers, fillvalue=[]), 1):
            wanted = [
                [(contest, point) for point in points if contest.needs_run(point)]
                for contest, points in zip(contests, asked, strict=True)
            ]
            # The optimizers take turns, so that a change in the machine's load meets them all.
            if jobs := [job for turn in zip_longest(*wanted) for job in turn if job]:
                say(f"\n{title}, round {number}.")
                points = [contest.entry.overrides(point) for contest, point in jobs]
                # The comparison has checked the code of both stages together.
                trials = run_points(
                    self.composer,
                    points,
                    self.path / folder,
                    self.launcher,
                    retry=True,
                    changed_code=True,
                )
                for (contest, point), trial in zip(jobs, trials, strict=True):
                    name = f"{folder}/{trial.folder}"
                    contest.record(point, name, RunFolder(self.path / name).read_result())
            for contest in contests:
                _refuse_only_crashes(self.path, contest.entry, contest.runs)


def _refuse_only_crashes(path: Path, entry: Entry, runs: Mapping[Point, Run]) -> None:
    """A bug says nothing about an optimizer, so it earns no verdict."""
    if runs and all(run.failure == "crashed" for run in runs.values()):
        first = next(iter(runs.values()))
        raise RunError(
            f"Every trial of {entry.label} on {entry.workload} crashed: {first.error}\n"
            f"See {short_path(path / first.folder)}/output.log."
        )
