"""Trains what each optimizer's tuning asks for, as two sweeps that grow round by round."""

import math
from collections import defaultdict
from collections.abc import Sequence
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


def run_stages(
    composer: Composer, path: Path, launcher: list[str], searches: Sequence[TuningRuns]
) -> None:
    def train(folder: str, jobs: list[tuple[TuningRuns, Point]]) -> None:
        points = [[*each.entry.overrides(point), *each.entry.tags] for each, point in jobs]
        # The comparison has checked the code of both stages together.
        trials = run_points(
            composer, points, path / folder, launcher, retry=True, changed_code=True
        )
        for (search, point), trial in zip(jobs, trials, strict=True):
            name = f"{folder}/{trial.folder}"
            search.record(point, name, RunFolder(path / name).read_result())

    # These are generators, so the second stage asks for nothing until the first has ended.
    scans = [search.tuning.scan() for search in searches]
    tunings = [search.tuning.tune() for search in searches]
    for folder, title, askers in [
        ("tuning", "Stage 1: the range of each rate", scans),
        ("seeds", "Stage 2: fresh seeds", tunings),
    ]:
        for number, asked in enumerate(zip_longest(*askers, fillvalue=[]), 1):
            wanted = [
                [(search, point) for point in points if search.needs_run(point)]
                for search, points in zip(searches, asked, strict=True)
            ]
            # All budgets go into one sweep, which trains the stretches that they share once.
            jobs = [job for turn in zip_longest(*wanted) for job in turn if job]
            if jobs:
                say(f"\n{title}, round {number}.")
                train(folder, jobs)
            for search in searches:
                _refuse_only_crashes(path, search)


def _refuse_only_crashes(path: Path, search: TuningRuns) -> None:
    """Raises if every run crashed, since a bug says nothing about an optimizer."""
    entry, runs = search.entry, search.runs
    if runs and all(run.failure == "crashed" for run in runs.values()):
        first = next(iter(runs.values()))
        raise RunError(
            f"Every trial of {entry.label} on {entry.workload} crashed: {first.error}\n"
            f"See {short_path(path / first.folder)}/output.log."
        )


def check_code(
    path: Path,
    comparison: Comparison,
    searches: Sequence[TuningRuns],
    changed_code: bool,
    typed: Sequence[str],
) -> None:
    """Pins today's code for every round, and refuses it if it is not what the old runs used."""
    pin_code_of(search.entry.config for search in searches)
    runs = counted_runs(run_folders(path), with_diverged=True)
    group, accepted = RunFolder(path), comparison.accepted_code
    hint = changed_code_command(group, typed)
    comparison.accepted_code = require_same_code(group, runs, accepted, changed_code, hint)


def label_code(path: Path, comparison: Comparison, searches: Sequence[TuningRuns]) -> None:
    """Notes which run had which code. A mix that the user never agreed to gets no verdict."""
    runs = counted_runs(run_folders(path), with_diverged=True)
    problem = mixed_code(RunFolder(path), runs, comparison.accepted_code)
    if problem:
        raise RunError(problem)
    labels = {folder.path: label for folder, label in code_labels(runs).items()}
    for search in searches:
        for run in search.runs.values():
            run.code = labels.get(path / run.folder, "")


def versions_used(path: Path, searches: Sequence[TuningRuns]) -> dict[str, list[str]]:
    """Returns the versions of Python, the main libraries and the plugins that the runs used."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for search in searches:
        names = ["python", *PACKAGES]
        for _, spec in search.entry.config.specs():
            names.append(f"{spec.kind}.{spec.name}")
            if isinstance(spec, Custom):
                names.append(spec.import_path.partition(".")[0].replace("_", "-"))
        for run in search.runs.values():
            facts = provenance.read(path / run.folder)
            known = facts | facts.get("packages", {}) | facts.get("plugins", {})
            for name in filter(known.get, names):
                found[name][str(known[name])] = None
    return {name: list(versions) for name, versions in found.items()}
