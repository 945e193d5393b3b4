"""Turns finished runs into each optimizer's standing on an experiment."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from pipeline.compare.plan import Workload, no_test_rows
from pipeline.compare.record import Experiment, Pace, Run, Standing
from pipeline.compare.verdict import NO_DIFFERENCE, Judgement, judge, mean_interval
from pipeline.config.overrides import parse_override
from pipeline.console import short_path
from pipeline.errors import RunError
from pipeline.record.folder import RunFolder
from pipeline.record.journal import read_history
from pipeline.record.result import Result


def read_run(
    path: Path, folder: str, point: Sequence[str], seed: int, metric: str | None = None
) -> Run:
    """`metric` is the test score to read."""
    result = _result(path, folder)
    settings = {item.key_or_group: item.value() for item in map(parse_override, point)}
    run = Run(folder=folder, seed=seed, settings=settings)
    spec, _, name = (metric or "").partition("/")
    test = result.metrics.get(spec, {}).get(name)
    if result.status != "finished" or result.objective is None or (metric and test is None):
        run.failure = "crashed" if result.failure_kind in ("error", "killed") else "diverged"
        run.error = result.error or "A score is not finite."
    else:
        run.validation, run.test = result.objective, test
    return run


def pick_winners(path: Path, workload: Workload, trials: Sequence[list[Run]]) -> Experiment:
    """`trials` has the runs of each entry."""
    for entry, runs in zip(workload.entries, trials, strict=True):
        # A bug says nothing about an optimizer, so it earns no verdict.
        if all(run.failure == "crashed" for run in runs):
            raise RunError(
                f"Every trial of {entry.label} on {workload.name} crashed: {runs[0].error}\n"
                f"See {short_path(path / runs[0].folder)}/output.log."
            )
    finished = [run for runs in trials for run in runs if not run.failure]
    if not finished:
        raise RunError(f"No trial on {workload.name} finished: {trials[0][0].error}")
    example, spec = _result(path, finished[0].folder), workload.test_spec
    name = example.objective_name.partition("/")[2]
    if name not in example.metrics.get(spec, {}):
        raise no_test_rows(workload)
    sign = 1 if example.direction == "min" else -1
    standings = {}
    for entry, runs in zip(workload.entries, trials, strict=True):
        scored = [run for run in runs if not run.failure]
        standings[entry.label] = Standing(
            space={parse_override(t).key_or_group: t.partition("=")[2] for t in entry.space},
            trials=runs,
            winner=min(scored, key=lambda run: sign * (run.validation or 0), default=None),
        )
    return Experiment(
        name=workload.name,
        objective=example.objective_name,
        metric=f"{spec}/{name}",
        direction=example.direction,
        test_rows=int(example.metrics[spec].get("rows") or 1),
        optimizers=standings,
    )


def judge_experiment(path: Path, experiment: Experiment, seeds: int, comparisons: int) -> None:
    """Fills in all that follows from the seeds' runs."""
    (_, first), *others = experiment.optimizers.items()
    experiment.target = _target(experiment)
    for standing in experiment.optimizers.values():
        scores = [run.test for run in standing.seeds if run.test is not None]
        if len(scores) > 1:
            standing.test = mean_interval(scores, experiment.test_rows)
        if scores:
            results = {r.folder: _result(path, r.folder) for r in standing.seeds if not r.failure}
            standing.other_metrics = _other_metrics(experiment, list(results.values()))
            standing.pace = _pace(path, experiment, standing, results)
    for label, standing in others:
        own, base = ([run.test for run in s.seeds] or [None] * seeds for s in (standing, first))
        judged = judge(own, base, experiment.direction, experiment.test_rows, comparisons)
        # No test is needed to rank one that failed at every setting below one that trains.
        if judged.verdict == NO_DIFFERENCE and standing.test and not first.winner:
            judged = Judgement(verdict="better", wins=judged.wins)
        elif judged.verdict == NO_DIFFERENCE and first.test and not standing.winner:
            judged = Judgement(verdict="worse")
        standing.against_first, experiment.verdicts[label] = judged, judged.verdict


def _result(path: Path, folder: str) -> Result:
    return RunFolder(path / folder).read_result()


def _target(experiment: Experiment) -> float | None:
    sign = 1 if experiment.direction == "min" else -1
    worst = [
        max(sign * run.validation for run in standing.seeds if run.validation is not None)
        for standing in experiment.optimizers.values()
        if standing.seeds and not any(run.failure for run in standing.seeds)
    ]
    if not worst:
        return None
    return sign * sorted(worst)[min(len(worst) - 1, len(experiment.optimizers) // 2)]


def _other_metrics(experiment: Experiment, results: Sequence[Result]) -> dict[str, float]:
    spec, _, judged = experiment.metric.partition("/")
    means = {}
    for name in results[0].metrics[spec]:
        values = [v for result in results if (v := result.metrics[spec].get(name)) is not None]
        if name not in ("rows", judged) and len(values) == len(results):
            means[name] = statistics.fmean(values)
    return means


def _pace(
    path: Path, experiment: Experiment, standing: Standing, results: dict[str, Result]
) -> Pace:
    # The journal's own times would count the pause before a resume.
    costs = {name: r.training_seconds / max(1, r.steps) for name, r in results.items()}
    pace = Pace(
        steps=statistics.median_low(result.steps for result in results.values()),
        seconds_per_step=statistics.median(costs.values()),
    )
    if (target := experiment.target) is None:
        return pace
    sign = 1 if experiment.direction == "min" else -1

    def is_there(value: float | None) -> bool:
        # The target is a score of kept weights, which were scored anew after training.
        return value is not None and sign * (value - target) <= 1e-6 * abs(target)

    arrivals = []
    for name in results:
        curve = read_history(RunFolder(path / name).journal_file).get(experiment.objective, [])
        arrivals += [(step, step * costs[name]) for step, value in curve if is_there(value)][:1]
    pace.seeds_on_target = len(arrivals)
    pace.trials_on_target = sum(is_there(run.validation) for run in standing.trials)
    # Seeds that never arrive are the slowest ones; dropping them would flatter the median.
    middle = math.ceil(len(standing.seeds) / 2) - 1
    if middle < len(arrivals):
        pace.steps_to_target = sorted(step for step, _ in arrivals)[middle]
        pace.seconds_to_target = sorted(seconds for _, seconds in arrivals)[middle]
    return pace
