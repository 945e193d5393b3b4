"""Turns finished runs into each optimizer's standing on an experiment."""

import math
import shlex
import statistics
from collections.abc import Sequence
from pathlib import Path

from pipeline.compare.plan import Workload, no_test_rows
from pipeline.compare.points import RATE, Point
from pipeline.compare.record import Comparison, Experiment, Pace, Run, Standing
from pipeline.compare.stages import Contest
from pipeline.compare.verdict import NO_DIFFERENCE, NO_VERDICT, Judgement, judge, mean_interval
from pipeline.errors import RunError
from pipeline.plugin.config import flatten
from pipeline.record.folder import RunFolder
from pipeline.record.journal import read_history
from pipeline.record.result import Result, differing_data

DESCRIBED = ("data", "model", "trainer", "scheduler")


def judge_experiment(
    path: Path, comparison: Comparison, workload: Workload, contests: Sequence[Contest], tests: int
) -> Experiment:
    """`tests` counts the verdicts of the whole comparison, which share its error rate."""
    experiment = _describe(path, workload, contests)
    for contest in contests:
        standing = _standing(path, experiment, contest, comparison.request.config_dir)
        experiment.optimizers[contest.entry.label] = standing
    experiment.target = _target(experiment)
    for contest, standing in zip(contests, experiment.optimizers.values(), strict=True):
        if scores := [run.test for run in standing.seeds if run.test is not None]:
            standing.test = mean_interval(scores, experiment.test_rows) if scores[1:] else None
            by_folder = {run.folder: contest.results[point] for point, run in contest.runs.items()}
            results = {r.folder: by_folder[r.folder] for r in standing.seeds if not r.failure}
            standing.other_metrics = _other_metrics(experiment, list(results.values()))
            standing.pace = _pace(path, experiment, standing, results)
            if workload.is_stacked:
                standing.pace.seconds_per_step = standing.pace.seconds_to_target = None
    (_, first), *others = experiment.optimizers.items()
    for label, standing in others:
        judged = _judge(comparison, experiment, standing, first, tests)
        standing.against_first, experiment.verdicts[label] = judged, judged.verdict
    return experiment


def _describe(path: Path, workload: Workload, contests: Sequence[Contest]) -> Experiment:
    runs = [(run, c.results[point]) for c in contests for point, run in c.runs.items()]
    finished = [(run, result) for run, result in runs if not run.failure]
    if not finished:
        raise RunError(f"No trial on {workload.name} finished: {runs[0][0].error}")
    if differing_data(result for _, result in finished):
        raise RunError(f"The data of {workload.name} changed between its runs. Start anew.")
    (run, example), spec = finished[0], workload.test_spec
    name = example.objective_name.partition("/")[2]
    if name not in example.metrics.get(spec, {}):
        raise no_test_rows(workload)
    # The stored config has references where the live one has secrets.
    stored = RunFolder(path / run.folder).read_settings()
    return Experiment(
        name=workload.name,
        objective=example.objective_name,
        curve=f"{workload.curve_spec}/{name}",
        metric=f"{spec}/{name}",
        direction=example.direction,
        test_rows=int(example.metrics[spec].get("rows") or 1),
        budget=workload.budget,
        settings=flatten({key: stored[key] for key in DESCRIBED if key in stored}),
        baselines={kind: by.get(spec, {}).get(name) for kind, by in example.baselines.items()},
        optimizers={},
    )


def _standing(
    path: Path, experiment: Experiment, contest: Contest, config_dir: str | None
) -> Standing:
    tuning, runs, entry = contest.tuning, contest.runs, contest.entry
    candidates = dict.fromkeys(point for point in tuning.candidates() if point in runs)
    # Where every trial of a seed failed, the first stands for it.
    chosen = [
        winner or min(points, key=lambda point: point not in runs)
        for winner, points in zip(tuning.winners(), tuning.trials, strict=True)
    ]
    standing = Standing(
        space=tuning.searched(),
        is_range_found=tuning.moves_range,
        problem=tuning.problem,
        trials=[runs[point] for point in candidates],
        extra_trials=[r for point, r in runs.items() if point not in (*candidates, *chosen)],
        seeds=[_with_test_score(contest, point, experiment.metric) for point in chosen],
    )
    if winners := [point for point in chosen if point in candidates and not runs[point].failure]:
        point = sorted(winners, key=lambda p: _rate(runs[p]))[(len(winners) - 1) // 2]
    elif finished := [point for point in candidates if not runs[point].failure]:
        point = min(finished, key=lambda p: tuning.scores[p].objective)  # Format 1's one winner.
    else:
        return standing
    standing.winner = runs[point]
    standing.settings = flatten(RunFolder(path / runs[point].folder).read_settings()["optimizer"])
    flags = ["--config-dir", config_dir] if config_dir else []
    standing.reproduce = shlex.join(["pipeline", "train", *flags, *entry.overrides(point)])
    return standing


def _rate(run: Run) -> float:
    rate = run.settings.get(RATE)
    return rate if isinstance(rate, int | float) else 0.0


def _with_test_score(contest: Contest, point: Point, metric: str) -> Run:
    if point not in contest.runs:
        error = "Every rate in the range is beyond the optimizer's limits."
        return Run(folder="", seed=point.seed, settings={}, failure="diverged", error=error)
    run, (spec, _, name) = contest.runs[point].model_copy(), metric.partition("/")
    if not run.failure:
        run.test = contest.results[point].metrics.get(spec, {}).get(name)
        if run.test is None:
            run.validation, run.failure, run.error = None, "diverged", "A score is not finite."
    return run


def _judge(
    comparison: Comparison, experiment: Experiment, standing: Standing, first: Standing, tests: int
) -> Judgement:
    if standing.problem or first.problem or not (standing.winner or first.winner):
        return Judgement(verdict=NO_VERDICT)
    failed = [None] * comparison.request.seeds
    own, base = ([run.test for run in side.seeds] or failed for side in (standing, first))
    rows, rate = experiment.test_rows, comparison.error_rate
    judged = judge(own, base, experiment.direction, rows, tests, rate)
    # No test is needed to rank one that failed at every setting below one that trains.
    if judged.verdict == NO_DIFFERENCE and standing.test and not first.winner:
        return Judgement(verdict="better", wins=judged.wins)
    if judged.verdict == NO_DIFFERENCE and first.test and not standing.winner:
        return Judgement(verdict="worse")
    return judged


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
        curve = read_history(RunFolder(path / name).journal_file).get(experiment.curve_key, [])
        arrivals += [(step, step * costs[name]) for step, value in curve if is_there(value)][:1]
    pace.seeds_on_target = len(arrivals)
    pace.trials_on_target = sum(is_there(run.validation) for run in standing.trials)
    # Seeds that never arrive are the slowest ones; dropping them would flatter the median.
    middle = math.ceil(len(standing.seeds) / 2) - 1
    if middle < len(arrivals):
        pace.steps_to_target = sorted(step for step, _ in arrivals)[middle]
        pace.seconds_to_target = sorted(seconds for _, seconds in arrivals)[middle]
    return pace
