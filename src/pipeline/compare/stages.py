"""Trains what each optimizer's tuning asks for, as two sweeps that grow round by round."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from pipeline.compare.plan import OptimizerPlan
from pipeline.compare.record import ComparedRun, Comparison
from pipeline.compare.tuning import Point, Score, Tuning
from pipeline.core.config.compose import Composer
from pipeline.core.config.overrides import parse_override
from pipeline.core.console import say, short_path
from pipeline.core.errors import RunError
from pipeline.core.plugin.custom import Custom
from pipeline.store.code import pin_code_of
from pipeline.store.folder import RunFolder
from pipeline.store.locate import run_folders
from pipeline.store.result import Result
from pipeline.store.tracking import describe as provenance
from pipeline.sweep.comparability import (
    changed_code_command,
    code_labels,
    counted_runs,
    mixed_code,
    require_same_code,
)
from pipeline.sweep.start import run_points

PACKAGES = ("experiment-pipeline", "torch", "numpy", "pytorch-lightning")


@dataclass
class TuningRuns:
    """One optimizer's tuning on one experiment, and the runs that it has had."""

    entry: OptimizerPlan
    tuning: Tuning
    runs: dict[Point, ComparedRun] = field(default_factory=dict)
    results: dict[Point, Result] = field(default_factory=dict)

    def record(self, point: Point, folder: str, result: Result) -> None:
        settings = {o.key_or_group: o.value() for o in map(parse_override, point.overrides)}
        run = self.runs[point] = ComparedRun(folder=folder, seed=point.seed, settings=settings)
        self.results[point], self.tuning.scores[point] = result, Score()
        if result.status != "finished" or result.objective is None:
            run.failure = "crashed" if result.failure_kind in ("error", "killed") else "diverged"
            run.error = result.error or "A score is not finite."
            return
        run.validation = result.objective
        objective = result.objective if result.direction == "min" else -result.objective
        scores = result.metrics.get(result.objective_name.partition("/")[0], {})
        loss = scores.get("loss", objective)
        self.tuning.scores[point] = Score(objective, math.inf if loss is None else loss)

    def needs_run(self, point: Point) -> bool:
        """Whether the point must be trained. A rate that the optimizer refuses fails at once."""
        if self.tuning.moves_range and not self.entry.accepts_rate(point.position):
            self.tuning.scores[point] = Score()
        return point not in self.tuning.scores


@dataclass(frozen=True)
class Stages:
    composer: Composer
    path: Path
    launcher: list[str]

    def run(self, contests: Sequence[TuningRuns]) -> None:
        scans = [contest.tuning.scan() for contest in contests]
        self._stage("tuning", "Stage 1: the range of each rate", contests, scans)
        tunings = [contest.tuning.tune() for contest in contests]
        self._stage("seeds", "Stage 2: fresh seeds", contests, tunings)

    def _stage(
        self,
        folder: str,
        title: str,
        contests: Sequence[TuningRuns],
        askers: Sequence[Iterator[list[Point]]],
    ) -> None:
        for number, asked in enumerate(zip_longest(*askers, fillvalue=[]), 1):
            wanted = [
                [(contest, point) for point in points if contest.needs_run(point)]
                for contest, points in zip(contests, asked, strict=True)
            ]
            # All budgets go into one sweep, which trains the stretches that they share once.
            jobs = [job for turn in zip_longest(*wanted) for job in turn if job]
            if jobs:
                say(f"\n{title}, round {number}.")
                points = [[*c.entry.overrides(point), *c.entry.tags] for c, point in jobs]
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


def _refuse_only_crashes(
    path: Path, entry: OptimizerPlan, runs: Mapping[Point, ComparedRun]
) -> None:
    """Raises if every run crashed, since a bug says nothing about an optimizer."""
    if runs and all(run.failure == "crashed" for run in runs.values()):
        first = next(iter(runs.values()))
        raise RunError(
            f"Every trial of {entry.label} on {entry.workload} crashed: {first.error}\n"
            f"See {short_path(path / first.folder)}/output.log."
        )


def check_code(
    path: Path,
    comparison: Comparison,
    contests: Sequence[TuningRuns],
    changed_code: bool,
    typed: Sequence[str],
) -> None:
    """Pins today's code for every round, and refuses it if it is not what the old runs used."""
    pin_code_of(contest.entry.config for contest in contests)
    runs = counted_runs(run_folders(path), with_diverged=True)
    group, accepted = RunFolder(path), comparison.accepted_code
    hint = changed_code_command(group, typed)
    comparison.accepted_code = require_same_code(group, runs, accepted, changed_code, hint)


def label_code(path: Path, comparison: Comparison, contests: Sequence[TuningRuns]) -> None:
    """Notes which run had which code. A mix that the user never agreed to gets no verdict."""
    runs = counted_runs(run_folders(path), with_diverged=True)
    problem = mixed_code(RunFolder(path), runs, comparison.accepted_code)
    if problem:
        raise RunError(problem)
    labels = {folder.path: label for folder, label in code_labels(runs).items()}
    for contest in contests:
        for run in contest.runs.values():
            run.code = labels.get(path / run.folder, "")


def versions_used(path: Path, contests: Sequence[TuningRuns]) -> dict[str, list[str]]:
    """Returns the versions of Python, the main libraries and the plugins that the runs used."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for contest in contests:
        names = ["python", *PACKAGES]
        for _, spec in contest.entry.config.specs():
            names.append(f"{spec.kind}.{spec.name}")
            if isinstance(spec, Custom):
                names.append(spec.import_path.partition(".")[0].replace("_", "-"))
        for run in contest.runs.values():
            facts = provenance.read(path / run.folder)
            known = facts | facts.get("packages", {}) | facts.get("plugins", {})
            for name in filter(known.get, names):
                found[name][str(known[name])] = None
    return {name: list(versions) for name, versions in found.items()}
