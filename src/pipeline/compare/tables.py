"""The tables and sentences that the terminal and the page share."""

import math
import statistics

from pipeline.compare.record import Comparison, Experiment, Run, Standing
from pipeline.compare.verdict import NO_DIFFERENCE, Interval, Verdict
from pipeline.report.page import Cell, Table, Tone

COVERAGE = (
    "The intervals cover the luck of the seed: initial weights, batch order and dropout. They do "
    "not cover the luck of the tuning, another sample of test rows, or another task or budget."
)
TONES: dict[Verdict, Tone] = {"better": "good", "worse": "bad", "mixed": "warning"}


def verdict_cell(verdict: Verdict) -> Cell:
    return Cell(verdict, TONES.get(verdict, "plain"))


def score_table(experiment: Experiment, with_other_metrics: bool = False) -> Table:
    standings = experiment.optimizers
    first = next(iter(standings))
    others = dict.fromkeys(name for s in standings.values() for name in s.other_metrics)
    names = list(others) if with_other_metrics else []
    gaps = [j.difference for s in standings.values() if (j := s.against_first) and j.difference]
    reach = max((max(-gap.low, gap.high) for gap in gaps), default=1.0)
    rows: list[list[object]] = []
    for colour, (label, standing) in enumerate(standings.items()):
        row = [Cell(label, colour=colour), tuned(standing.winner), _score(standing)]
        against: list[object] = ["", "", ""]
        if judged := standing.against_first:
            wins = f"{judged.wins} of {len(standing.seeds)}" if standing.seeds else ""
            against = [_difference(judged.difference, reach), wins, verdict_cell(judged.verdict)]
        rows.append([*row, *map(standing.other_metrics.get, names), *against])
    header = ["optimizer", "tuned", experiment.metric, *names, f"minus {first}", "seeds won"]
    return Table([*header, "verdict"], rows)


def pace_table(experiment: Experiment) -> Table:
    rows = []
    for colour, (label, standing) in enumerate(experiment.optimizers.items()):
        pace, cells = standing.pace, ["", "", "", ""]
        if pace:
            steps = "not reached" if pace.steps_to_target is None else f"{pace.steps_to_target:,}"
            cells = [
                f"{steps} ({pace.seeds_on_target} of {len(standing.seeds)} seeds)",
                "" if pace.seconds_to_target is None else f"{pace.seconds_to_target:,.2f} s",
                f"{1000 * pace.seconds_per_step:,.2f} ms",
                f"{pace.trials_on_target} of {len(standing.trials)}",
            ]
        diverged = ", ".join(
            f"{sum(run.failure == 'diverged' for run in runs)} of {len(runs)} {name}"
            for name, runs in (("trials", standing.trials), ("seeds", standing.seeds))
            if any(run.failure == "diverged" for run in runs)
        )
        middle = _median_trial(experiment, standing)
        rows.append([Cell(label, colour=colour), *cells, middle, diverged or "none"])
    header = ["steps to target", "time to target", "time per step", "trials on target"]
    return Table(["optimizer", *header, "median trial", "diverged"], rows)


def about(experiment: Experiment) -> str:
    better = "lower" if experiment.direction == "min" else "higher"
    return f"{experiment.metric} on {experiment.test_rows:,} rows; {better} is better"


def about_target(experiment: Experiment) -> str:
    if experiment.target is None:
        return "There is no target, since no optimizer finished on every seed."
    return f"The target is a {experiment.objective} of {experiment.target:.4g}."


def about_intervals(comparison: Comparison) -> str:
    count = len(comparison.verdicts) * len(comparison.experiments)
    corrected = f", and corrected for {count} comparisons" if count > 1 else ""
    return (
        f"± is a 95% interval over {comparison.request.seeds} seeds. "
        f"Differences are paired by seed{corrected}."
    )


def sentence(comparison: Comparison, label: str) -> str:
    """The verdict in words, which leave no doubt about who is compared with whom."""
    verdict, first = comparison.verdicts[label], comparison.baseline
    if verdict == NO_DIFFERENCE:
        return f"{label}: no detectable difference from {first}."
    if len(comparison.experiments) == 1:
        return f"{label} is {verdict} than {first}."
    where: dict[str, list[str]] = {"better": [], "worse": [], NO_DIFFERENCE: []}
    for experiment in comparison.experiments:
        where[experiment.verdicts[label]].append(experiment.name)
    parts = "; ".join(f"{found} on {', '.join(names)}" for found, names in where.items() if names)
    lead = "is mixed against" if verdict == "mixed" else f"is {verdict} than"
    return f"{label} {lead} {first} ({parts})."


def tuned(run: Run | None) -> str:
    settings = run.settings.items() if run else ()
    return " ".join(f"{key.removeprefix('optimizer.')}={value}" for key, value in settings)


def _score(standing: Standing) -> str:
    finished = sum(not run.failure for run in standing.seeds)
    if standing.test is None:
        return f"{finished} of {len(standing.seeds)} seeds finished" if finished else "failed"
    note = f" ({finished} of {len(standing.seeds)} seeds)" if finished < len(standing.seeds) else ""
    return _plus_minus(standing.test) + note


def _difference(gap: Interval | None, reach: float) -> Cell:
    if gap is None:
        return Cell("judged by rank")
    return Cell(_plus_minus(gap, "+"), interval=(gap.low / reach, gap.high / reach))


def _plus_minus(interval: Interval, sign: str = "") -> str:
    """Two digits of the margin, and the mean to the same place."""
    margin = (interval.high - interval.low) / 2
    if not 1e-7 < margin < 1e7:
        return f"{interval.mean:{sign}.3g} ± {margin if margin > 1e-200 else 0:.2g}"
    places = max(0, 1 - math.floor(math.log10(margin)))
    return f"{interval.mean:{sign}.{places}f} ± {margin:.{places}f}"


def _median_trial(experiment: Experiment, standing: Standing) -> float | str:
    """What an untuned setting is likely to give, and so how sensitive the optimizer is."""
    sign = 1 if experiment.direction == "min" else -1
    values = [math.inf if r.validation is None else sign * r.validation for r in standing.trials]
    middle = statistics.median(values)
    return sign * middle if math.isfinite(middle) else "failed"
