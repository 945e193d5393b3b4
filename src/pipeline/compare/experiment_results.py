"""Turns finished runs into an experiment's results: scores, verdicts, speeds and warnings."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.compare.plan import Workload, no_test_rows
from pipeline.compare.record import (
    NO_DIFFERENCE,
    NO_VERDICT,
    ComparedRun,
    Comparison,
    Experiment,
    Judgement,
    OptimizerResult,
    Pace,
    judge,
    mean_interval,
)
from pipeline.compare.stages import TuningRuns
from pipeline.compare.tuning import RATE, Point
from pipeline.core.config.overrides import parse_override
from pipeline.core.errors import RunError
from pipeline.core.plugin.config import flatten
from pipeline.core.plugin.optimizer import log_interval
from pipeline.report.page import as_command
from pipeline.store.folder import RunFolder
from pipeline.store.journal import read_history
from pipeline.store.result import Result, differing_data
from pipeline.sweep.space import Choice, dimension

DESCRIBED = ("data", "model", "trainer", "scheduler")


def judge_experiment(
    path: Path,
    comparison: Comparison,
    workload: Workload,
    contests: Sequence[TuningRuns],
    tests: int,
) -> Experiment:
    """Returns the experiment's results, with each optimizer but the first judged once.

    `tests` counts the verdicts of the whole comparison, which share its error rate.
    """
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
    for label, standing in list(experiment.optimizers.items())[1:]:
        standing.against = comparison.judged_against(label)
        base = experiment.optimizers[standing.against]
        judged = _judge(comparison, experiment, standing, base, tests)
        standing.against_first, experiment.verdicts[label] = judged, judged.verdict
    return experiment


def _describe(path: Path, workload: Workload, contests: Sequence[TuningRuns]) -> Experiment:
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
    path: Path, experiment: Experiment, contest: TuningRuns, config_dir: str | None
) -> OptimizerResult:
    tuning, runs, entry = contest.tuning, contest.runs, contest.entry
    candidates = dict.fromkeys(point for point in tuning.candidates() if point in runs)
    # Where every trial of a seed failed, the first stands for it.
    chosen = [
        winner or min(points, key=lambda point: point not in runs)
        for winner, points in zip(tuning.winners(), tuning.trials, strict=True)
    ]
    standing = OptimizerResult(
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
        point = min(finished, key=lambda p: tuning.scores[p].objective)  # Format 1 has one winner.
    else:
        return standing
    standing.winner = runs[point]
    stored = RunFolder(path / runs[point].folder).read_settings()
    standing.settings = flatten(stored["optimizer"])
    standing.settings |= flatten(stored.get("modifier", {}), "modifier.")
    flags = ["--config-dir", config_dir] if config_dir else []
    standing.reproduce = as_command(["pipeline", "train", *flags, *entry.overrides(point)])
    return standing


def _rate(run: ComparedRun) -> float:
    rate = run.settings.get(RATE)
    return rate if isinstance(rate, int | float) else 0.0


def _with_test_score(contest: TuningRuns, point: Point, metric: str) -> ComparedRun:
    if point not in contest.runs:
        error = "Every rate in the range is beyond the optimizer's limits."
        return ComparedRun(folder="", seed=point.seed, settings={}, failure="diverged", error=error)
    run, (spec, _, name) = contest.runs[point].model_copy(), metric.partition("/")
    if not run.failure:
        run.test = contest.results[point].metrics.get(spec, {}).get(name)
        if run.test is None:
            run.validation, run.failure, run.error = None, "diverged", "A score is not finite."
    return run


def _judge(
    comparison: Comparison,
    experiment: Experiment,
    standing: OptimizerResult,
    first: OptimizerResult,
    tests: int,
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
    """Returns the best validation score that most of the optimizers reach on every seed."""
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
        found = [result.metrics[spec].get(name) for result in results]
        values = [value for value in found if value is not None]
        if name not in ("rows", judged) and len(values) == len(results):
            means[name] = statistics.fmean(values)
    return means


def _pace(
    path: Path, experiment: Experiment, standing: OptimizerResult, results: dict[str, Result]
) -> Pace:
    # The journal's own times would count the pause before a resume.
    costs = {name: r.training_seconds / max(1, r.steps) for name, r in results.items()}
    pace = Pace(
        steps=statistics.median_low(result.steps for result in results.values()),
        seconds_per_step=statistics.median(costs.values()),
    )
    target = experiment.target
    if target is None:
        return pace
    sign = 1 if experiment.direction == "min" else -1

    def reaches_target(value: float | None) -> bool:
        # The target is a score of kept weights, which were scored anew after training.
        return value is not None and sign * (value - target) <= 1e-6 * abs(target)

    arrivals = []
    for name in results:
        curve = read_history(RunFolder(path / name).journal_file).get(experiment.curve_key, [])
        steps = [step for step, value in curve if reaches_target(value)]
        arrivals += [(step, step * costs[name]) for step in steps[:1]]
    pace.seeds_on_target = len(arrivals)
    pace.trials_on_target = sum(reaches_target(run.validation) for run in standing.trials)
    # Seeds that never arrive are the slowest ones; dropping them would flatter the median.
    middle = math.ceil(len(standing.seeds) / 2) - 1
    if middle < len(arrivals):
        pace.steps_to_target = sorted(step for step, _ in arrivals)[middle]
        pace.seconds_to_target = sorted(seconds for _, seconds in arrivals)[middle]
    return pace


def caveats(workload: Workload, experiment: Experiment) -> list[str]:
    """Returns what a reader must know before trusting the experiment's verdicts."""
    found = []
    for entry in workload.entries:
        label, standing = entry.label, experiment.optimizers[entry.label]
        other = experiment.against(label)
        base = experiment.optimizers[other]
        found += [*_tuning_warnings(label, standing), *_seed_warnings(label, standing)]
        found += _untried_value_warnings(label, standing)
        groups = workload.differences(entry, other)
        if groups:
            found.append(f"{label} and {other} differ in the {' and the '.join(groups)} too.")
        if standing is not base and not (standing.problem or base.problem):
            found += _pair_warnings(label, standing, other, base)
    return found


def _pair_warnings(
    label: str, standing: OptimizerResult, first: str, base: OptimizerResult
) -> Iterator[str]:
    if standing.trials_per_seed != base.trials_per_seed:
        yield (
            f"{label} had {standing.trials_per_seed} trial(s) and {first} had "
            f"{base.trials_per_seed}, because a space has fewer points than --trials."
        )
    if standing.pace and base.pace and standing.pace.steps != base.pace.steps:
        yield (
            f"{label} ran {standing.pace.steps:,} steps and {first} ran {base.pace.steps:,}: "
            "a monitor or a callback stopped one of them."
        )
    own, other = ([run.test for run in side.seeds] for side in (standing, base))
    judged = standing.against_first
    if judged and judged.p_value and not judged.difference and None not in (*own, *other):
        yield f"One seed of {label} or {first} was far worse than the rest, so ranks decided."
    if standing.test and own == other:
        yield f"{label} and {first} scored exactly the same on every seed."


def _tuning_warnings(label: str, standing: OptimizerResult) -> Iterator[str]:
    runs = [*standing.extra_trials, *standing.trials]
    if crashed := [run for run in runs if run.failure == "crashed"]:
        yield f"{len(crashed)} of {label}'s {len(runs)} trials crashed: {_cause(crashed[0].error)}"
    if standing.problem:
        yield (
            f"There is no verdict with {label}: {standing.problem}. To judge it all the same, type "
            f"its rate or its range, as in {label}.lr=0.001."
        )
    elif standing.winner is None:
        yield f"{label} failed in every trial. If its rates were too high, search lower ones."
    elif standing.trials_per_seed == 1:
        yield f"{label} had one trial, so it was not tuned."
    elif len({(run.seed, run.validation) for run in standing.trials}) == standing.tunings:
        yield f"Every trial of {label} scored the same: its space makes no difference."
    else:
        yield from _edge_warnings(label, standing)


def _untried_value_warnings(label: str, standing: OptimizerResult) -> Iterator[str]:
    for key, sweep in standing.space.items():
        axis = dimension(parse_override(f"{key}={sweep}"))
        tried = {repr(run.settings[key]) for run in standing.trials}
        listed = len(set(axis.options)) if isinstance(axis, Choice) else 0
        if 0 < len(tried) < listed:
            yield (
                f"{label} tried only {len(tried)} of the {listed} values of "
                f"{key.removeprefix('optimizer.')}. Raise --trials to try them all."
            )


def _edge_warnings(label: str, standing: OptimizerResult) -> Iterator[str]:
    """Warns of each setting whose best value was mostly at one end of a fixed range."""
    winners = [run for run in standing.seeds if not run.failure]
    if standing.tunings == 1 and standing.winner:
        winners = [standing.winner]
    for key, sweep in standing.space.items():
        tried = defaultdict(set)
        for run in standing.trials:
            if type(run.settings[key]) in (int, float):
                tried[run.seed].add(run.settings[key])
        ends = Counter[str]()
        for run in winners:
            value, values = run.settings[key], tried[run.seed]
            # Nothing lies below a decay or a momentum of 0.
            if value and value in values and ("interval(" in sweep or len(values) > 2):
                ends.update(lowest=value == min(values), highest=value == max(values))
        for end, count in ends.items():
            if 2 * count > len(winners) and not (key == RATE and standing.is_range_found):
                pick = max if end == "highest" else min
                yield _at_edge(label, key, pick(run.settings[key] for run in winners), end)


def _at_edge(label: str, key: str, value: float, end: str) -> str:
    name = key.removeprefix("optimizer.")
    wider = f": '{label}.{name}={log_interval(value).replace(' ', '')}'" if key == RATE else "."
    return (
        f"{label}'s best {name}, {value:g}, is the {end} one tried, at the edge of a space that "
        f"is kept as given. It may do better beyond. Move the space{wider}"
    )


def _seed_warnings(label: str, standing: OptimizerResult) -> Iterator[str]:
    seeds = standing.seeds
    if failed := [run for run in seeds if run.failure]:
        crashes = [f" One crashed: {_cause(r.error)}" for r in failed if r.failure == "crashed"]
        yield (
            f"{label} failed on {len(failed)} of {len(seeds)} seeds. They rank last in its "
            f"verdict, and its mean leaves them out.{''.join(crashes[:1])}"
        )
    elif seeds and len({(run.validation, run.test) for run in seeds}) == 1:
        yield f"{label} scored the same on every seed, so its interval shows no more than rounding."


def _cause(error: str | None) -> str:
    return (error or "").partition("\n")[0]
