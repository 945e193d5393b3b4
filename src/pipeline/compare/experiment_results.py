"""Turns finished runs into an experiment's results: its scores and its verdicts."""

import hashlib
import inspect
import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.compare.curves import why_not_decayed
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
    Verdict,
    judge,
    mean_interval,
)
from pipeline.compare.stages import TuningRuns
from pipeline.compare.tuning import RATE, TIE, Point
from pipeline.core.errors import RunError
from pipeline.core.plugin.config import Config, flatten
from pipeline.core.plugin.custom import Custom, locate
from pipeline.report.page import as_command
from pipeline.store.folder import RunFolder
from pipeline.store.result import Result, differing_data

DESCRIBED = ("data", "model", "trainer", "scheduler")


def judge_experiment(
    path: Path,
    comparison: Comparison,
    workload: Workload,
    searches: Sequence[TuningRuns],
    tests: int,
) -> Experiment:
    """Returns the experiment's results, with each optimizer but the first judged once.

    `tests` counts the verdicts of the whole comparison, which share its error rate.
    """
    experiment = _describe(path, workload, searches)
    for search in searches:
        optimizer = _optimizer_result(path, experiment, search, comparison.request.config_dir)
        experiment.optimizers[search.entry.label] = optimizer
    by_label = {search.entry.label: search for search in searches}
    for label, optimizer in experiment.optimizers.items():
        search, results = by_label[label], _winners(by_label[label], optimizer)
        if results:
            scores = [run.test for run in optimizer.seeds if run.test is not None]
            optimizer.test = mean_interval(scores, experiment.test_rows) if scores[1:] else None
            optimizer.other_metrics = _other_metrics(experiment, list(results.values()))
            optimizer.pace = Pace(steps=statistics.median_low(r.steps for r in results.values()))
        optimizer.code = _code(search, searches)
        optimizer.why_no_speedup = _why_no_speedup(path, search, optimizer)
    for label, optimizer in list(experiment.optimizers.items())[1:]:
        base = optimizer.against = comparison.judged_against(label)
        judged = _judge_without_test(experiment, by_label[label], by_label[base])
        judged = judged or _judge(comparison, experiment, optimizer, tests)
        optimizer.against_first, experiment.verdicts[label] = judged, judged.verdict
    return experiment


def _winners(search: TuningRuns, optimizer: OptimizerResult) -> dict[str, Result]:
    """Returns the results of the seeds' winners that finished, by folder."""
    by_folder = {run.folder: search.results[point] for point, run in search.runs.items()}
    return {run.folder: by_folder[run.folder] for run in optimizer.seeds if not run.failure}


def _describe(path: Path, workload: Workload, searches: Sequence[TuningRuns]) -> Experiment:
    runs = [(run, c.results[point]) for c in searches for point, run in c.runs.items()]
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
        recipe=workload.recipe,
        swept=workload.swept,
        study=workload.study,
        scores_last_weights=workload.scores_last_weights,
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


def _optimizer_result(
    path: Path, experiment: Experiment, search: TuningRuns, config_dir: str | None
) -> OptimizerResult:
    tuning, runs, entry = search.tuning, search.runs, search.entry
    candidates = dict.fromkeys(point for point in tuning.candidates() if point in runs)
    # Where every trial of a seed failed, the first stands for it.
    chosen = [
        winner or min(points, key=lambda point: point not in runs)
        for winner, points in zip(tuning.winners(), tuning.trials, strict=True)
    ]
    optimizer = OptimizerResult(
        space=tuning.searched(),
        is_range_found=tuning.moves_range,
        problem=tuning.problem,
        dropped=entry.dropped,
        trials=[runs[point] for point in candidates],
        extra_trials=[r for point, r in runs.items() if point not in (*candidates, *chosen)],
        seeds=[_with_test_score(search, point, experiment.metric) for point in chosen],
    )
    if winners := [point for point in chosen if point in candidates and not runs[point].failure]:
        point = sorted(winners, key=lambda p: _rate(runs[p]))[(len(winners) - 1) // 2]
    elif finished := [point for point in candidates if not runs[point].failure]:
        point = min(finished, key=lambda p: tuning.scores[p].objective)  # Format 1 has one winner.
    else:
        return optimizer
    optimizer.winner = runs[point]
    stored = RunFolder(path / runs[point].folder).read_settings()
    optimizer.settings = flatten(stored["optimizer"])
    optimizer.settings |= flatten(stored.get("modifier", {}), "modifier.")
    optimizer.groups = search.results[point].optimizer_groups
    flags = ["--config-dir", config_dir] if config_dir else []
    optimizer.reproduce = as_command(["pipeline", "train", *flags, *entry.overrides(point)])
    return optimizer


def _rate(run: ComparedRun) -> float:
    rate = run.settings.get(RATE)
    return rate if isinstance(rate, int | float) else 0.0


def _with_test_score(search: TuningRuns, point: Point, metric: str) -> ComparedRun:
    if point not in search.runs:
        error = "Every rate in the range is beyond the optimizer's limits."
        return ComparedRun(folder="", seed=point.seed, settings={}, failure="diverged", error=error)
    run, (spec, _, name) = search.runs[point].model_copy(), metric.partition("/")
    if not run.failure:
        run.test = search.results[point].metrics.get(spec, {}).get(name)
        if run.test is None:
            run.validation, run.failure, run.error = None, "diverged", "A score is not finite."
    return run


def _code(search: TuningRuns, searches: Sequence[TuningRuns]) -> dict[str, str]:
    """Returns the digests of the files that define the optimizer, and of those only it imported."""

    def used(runs: TuningRuns) -> dict[str, str]:
        return {f: digest for r in runs.results.values() for f, digest in r.used_code.items()}

    recorded = used(search)
    shared = set(recorded).intersection(*map(used, searches))
    digests = {}
    for definition in _definitions(search.entry.config):
        name = f"{definition.__module__}.{definition.__name__}"
        if name in recorded:  # A notebook's class has no file.
            digests[name] = recorded[name]
            continue
        with suppress(TypeError, OSError):  # Neither has compiled code.
            file = Path(inspect.getfile(definition))
            own = file.relative_to(Path.cwd()).as_posix() if file.is_relative_to(Path.cwd()) else ""
            if own in recorded:  # The file may have been edited since the runs imported it.
                digests[own] = recorded[own]
            else:
                digests[definition.__module__] = hashlib.sha256(file.read_bytes()).hexdigest()
    return digests | {file: digest for file, digest in recorded.items() if file not in shared}


def _definitions(config: Config) -> list[Any]:
    specs = [config.optimizer, *config.modifier.values()]
    return [locate(s.import_path, s.kind) if isinstance(s, Custom) else type(s) for s in specs]


def _why_no_speedup(path: Path, search: TuningRuns, optimizer: OptimizerResult) -> str | None:
    """Returns why the winners do not show the best that the optimizer can do in this budget."""
    entry, results = search.entry, _winners(search, optimizer)
    if optimizer.problem:
        return "has no best rate"
    if len(results) < max(1, len(optimizer.seeds)):
        return "failed on a seed"
    if optimizer.tunings < len(optimizer.seeds):
        return "was tuned only once, and not on each seed"
    if optimizer.trials_per_seed < 2 and (entry.is_tunable or optimizer.space):
        return "had one trial a seed, and so was not tuned"
    is_schedule_tuned = any(key.startswith("scheduler") for key in optimizer.space)
    for folder, result in results.items():
        config = entry.config_of(path / folder) if is_schedule_tuned else entry.config
        reason = why_not_decayed(config.scheduler, RunFolder(path / folder), result)
        if reason:
            return reason
    if len({result.steps for result in results.values()}) > 1:
        return "ran for another number of steps on each seed"
    return None


def _judge_without_test(
    experiment: Experiment, own: TuningRuns, base: TuningRuns
) -> Judgement | None:
    """Returns the outcome if one of the two did not learn, or if a best rate was not found."""
    sides: list[tuple[Verdict, TuningRuns, TuningRuns]] = [
        ("worse", own, base),
        ("better", base, own),
    ]
    for verdict, loser, winner in sides:
        if _learns_at_no_rate(loser) and _is_ahead_of_all(experiment, winner, loser):
            return Judgement(verdict=verdict, reason=f"{loser.entry.label} learned at no rate")
    if own.tuning.problem or base.tuning.problem:
        return Judgement(verdict=NO_VERDICT, reason="a best rate was not found")
    if not any(experiment.optimizers[side.entry.label].winner for side in (own, base)):
        return Judgement(verdict=NO_VERDICT, reason="both failed in every trial")
    if not any(_may_beat_constant(experiment, side) for side in (own, base)):
        return Judgement(verdict=NO_VERDICT, reason="neither beats the constant baseline")
    return None


def _learns_at_no_rate(search: TuningRuns) -> bool:
    """Returns whether the rate was searched for, and none did better than no training would."""
    tuning = search.tuning
    if not tuning.moves_range:
        return False
    losses = {point: score.loss for point, score in tuning.scores.items()}
    beats_constant = []
    for point, result in search.results.items():
        spec = result.objective_name.partition("/")[0]
        constant = result.baselines.get("constant", {}).get(spec, {}).get("loss")
        if losses[point] < math.inf:
            beats_constant.append(constant is None or losses[point] < constant)
    if not any(beats_constant):
        return True
    # An untrained or a pretrained network may beat the constant too. Its loss is the one at which
    # the lowest rates level off, provided that the rate makes a difference at all.
    scan = [losses[point] for point in sorted(losses, key=lambda point: point.position)]
    tie = TIE * abs(min(scan))
    return bool(tuning.problem) and max(scan[:3]) <= min(scan) + tie < max(scan)


def _is_ahead_of_all(experiment: Experiment, search: TuningRuns, other: TuningRuns) -> bool:
    """Returns whether an optimizer learned, and beat the other's best run on every seed."""
    optimizer = experiment.optimizers[search.entry.label]
    best = min(score.objective for score in other.tuning.scores.values())
    if optimizer.problem:
        # On separable data the loss falls without end as the rate grows, so only the scan has run.
        scores = search.tuning.scores
        lowest = scores[min(scores, key=lambda point: point.position)].loss
        gains = min(score.loss for score in scores.values()) < lowest - TIE * abs(lowest)
        is_ahead = min(score.objective for score in scores.values()) < best
        return gains and is_ahead and not _learns_at_no_rate(search)
    if not optimizer.test or not _may_beat_constant(experiment, search):
        return False
    winners = search.tuning.winners()
    return all(point and search.tuning.scores[point].objective < best for point in winners)


def _may_beat_constant(experiment: Experiment, search: TuningRuns) -> bool:
    """Returns whether the winners beat the constant answer on average, or it was not scored."""
    spec, _, name = experiment.metric.partition("/")
    sign = 1 if experiment.direction == "min" else -1
    leads = []
    # With folds, each seed has its own test rows, and so its own constant.
    for result in _winners(search, experiment.optimizers[search.entry.label]).values():
        constant = result.baselines.get("constant", {}).get(spec, {}).get(name)
        if constant is None:
            return True
        leads.append(sign * (constant - (result.metrics[spec][name] or 0.0)))
    # A model that gives the constant answer may differ from it by rounding.
    return bool(leads) and statistics.fmean(leads) > 1e-6 * abs(constant or 0.0)


def _judge(
    comparison: Comparison, experiment: Experiment, optimizer: OptimizerResult, tests: int
) -> Judgement:
    first = experiment.optimizers[optimizer.against or comparison.baseline]
    failed = [None] * comparison.request.seeds
    own, base = ([run.test for run in side.seeds] or failed for side in (optimizer, first))
    rows, rate = experiment.test_rows, comparison.error_rate
    judged = judge(own, base, experiment.direction, rows, tests, rate)
    # No test is needed to rank one that failed at every setting below one that trains.
    if judged.verdict == NO_DIFFERENCE and optimizer.test and not first.winner:
        return Judgement(verdict="better", wins=judged.wins)
    if judged.verdict == NO_DIFFERENCE and first.test and not optimizer.winner:
        return Judgement(verdict="worse")
    return judged


def _other_metrics(experiment: Experiment, results: Sequence[Result]) -> dict[str, float]:
    spec, _, judged = experiment.metric.partition("/")
    means = {}
    for name in results[0].metrics[spec]:
        found = [result.metrics[spec].get(name) for result in results]
        values = [value for value in found if value is not None]
        if name not in ("rows", judged) and len(values) == len(results):
            means[name] = statistics.fmean(values)
    return means
