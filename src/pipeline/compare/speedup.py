"""Estimates how many times more steps a baseline needs than another optimizer, for the same score.

Each optimizer has a curve of score against the logarithm of the budget, and a speed-up is a shift
along that axis. The estimate is the shift at which the two curves agree. Its interval holds every
shift that a paired t-test over the seeds does not reject, as Fieller's interval for a ratio does.
Only shifts that stay within the measured budgets are tried, so nothing is extrapolated.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.compare.record import (
    MIN_BUDGETS,
    NO_VERDICT,
    BudgetSpeedup,
    Comparison,
    Experiment,
    Pace,
    Ratio,
    Speedup,
    Study,
)

Array = NDArray[np.float64]
SHIFTS = 401
SAMPLES = 24
"""Two curves are compared at this many points of the stretch that they share."""


class Curve:
    """One optimizer's loss on each seed, against the logarithm of the steps."""

    def __init__(self, logs: Array, losses: Array) -> None:
        from scipy.interpolate import PchipInterpolator

        # Whoever has more steps may use fewer, so a budget counts with the best one up to it.
        means = losses.mean(axis=1)
        best = losses[[means[: index + 1].argmin() for index in range(len(means))]]
        self._logs, self._cubic = logs, PchipInterpolator(logs, best)
        slopes = np.diff(best.mean(axis=1)) / np.diff(logs)
        bends = np.pad(np.abs(np.diff(slopes)) / (logs[2:] - logs[:-2]), 1)
        # Each stretch between two budgets takes the larger second difference of its two ends.
        self._bends = np.maximum(bends[:-1], bends[1:])

    def at(self, places: Array) -> Array:
        """Returns the losses on a monotone cubic, with the seeds as a further axis."""
        return np.asarray(self._cubic(places))

    def error(self, places: Array) -> Array:
        """Returns how far a straight line between two budgets could miss a curve this bent. More
        seeds cannot show how it runs there, so an interval must allow for that."""
        index = (np.searchsorted(self._logs, places) - 1).clip(0, len(self._bends) - 1)
        product = (places - self._logs[index]) * (self._logs[index + 1] - places)
        return np.asarray(self._bends[index] * np.abs(product))


@dataclass(frozen=True)
class ScoreCurves:
    """The scores of an optimizer and of its baseline, with a row for each budget and a column for
    each seed. Lower is better."""

    steps: Sequence[int]
    own: Array
    base: Array
    test_rows: int
    error_rate: float

    def overall(self) -> Ratio:
        """Returns the one shift that levels the two curves, over all of the stretch they share."""
        logs = np.log(self.steps)
        shifts = np.linspace(-1, 1, SHIFTS) * (logs[-1] - logs[0])
        first, last = logs[0] - shifts.clip(max=0), logs[-1] - shifts.clip(min=0)
        shares = (np.arange(SAMPLES) + 0.5) / SAMPLES
        places = first[:, None] + (last - first)[:, None] * shares
        own, base, shifted = Curve(logs, self.own), Curve(logs, self.base), places + shifts[:, None]
        lead = (base.at(shifted) - own.at(places)).mean(axis=1)
        # The two curves bend alike, so their errors do not add up.
        allowance = (base.error(shifted) + own.error(places)).mean(axis=1) / 2
        return self._solve(shifts, lead, allowance)

    def at_budget(self, index: int) -> Ratio:
        """Returns the steps in which the baseline reaches one budget's score, over that budget."""
        logs = np.log(self.steps)
        places = np.linspace(logs[0], logs[-1], SHIFTS)
        base = Curve(logs, self.base)
        lead = base.at(places) - self.own[index]
        return self._solve(places - logs[index], lead, base.error(places))

    def _solve(self, shifts: Array, lead: Array, allowance: Array) -> Ratio:
        """`lead` is how far the optimizer is ahead at each shift, on each seed."""
        from scipy.special import stdtrit

        seeds, mean = lead.shape[1], lead.mean(axis=1)
        # As for a verdict, seeds that agree to within one test row's share do so by luck.
        least_sd = np.median(np.abs([self.own, self.base])) / self.test_rows
        error = lead.std(axis=1, ddof=1).clip(min=least_sd) / math.sqrt(seeds)
        margin = error * stdtrit(seeds - 1, 1 - self.error_rate / 2) + allowance
        lower, upper = mean - margin, mean + margin
        first, last = _first_zero(shifts, mean), _last_zero(shifts, mean)
        # Curves that are level over a whole stretch, as at an accuracy of 1, fix no single shift.
        is_measured = mean[0] >= 0 >= mean[-1] and last - first <= shifts[1] - shifts[0]
        return Ratio(
            ratio=_factor((first + last) / 2) if is_measured else None,
            low=_factor(_first_zero(shifts, lower)) if lower[0] > 0 else None,
            high=_factor(_last_zero(shifts, upper)) if upper[-1] < 0 else None,
        )


def _first_zero(shifts: Array, values: Array) -> float:
    """Returns where the values first fall to zero, or the last shift if they never do."""
    [reached] = np.nonzero(values <= 0)
    if not len(reached) or reached[0] == 0:
        return float(shifts[0] if len(reached) else shifts[-1])
    pair = [reached[0], reached[0] - 1]
    return float(np.interp(0, values[pair], shifts[pair]))


def _last_zero(shifts: Array, values: Array) -> float:
    return _first_zero(shifts[::-1], -values[::-1])


def _factor(shift: float) -> float:
    return float(f"{math.exp(shift):.6g}")


def add_speedups(comparison: Comparison) -> None:
    """Fills in the studies, and each optimizer's speed-up over all of them."""
    groups: dict[str, list[Experiment]] = {}
    for experiment in comparison.experiments:
        groups.setdefault(experiment.study, []).append(experiment)
    comparison.studies = [
        _study(comparison, name, group) for name, group in groups.items() if len(group) > 1
    ]
    counted = [study for study in comparison.studies if len(study.experiments) >= MIN_BUDGETS]
    # A mean over only the studies in which an optimizer did well enough would flatter it.
    comparison.speedups = {
        label: _combined([study.speedups[label] for study in counted])
        for label in comparison.verdicts
        if counted and all(label in study.speedups for study in counted)
    }


def _study(comparison: Comparison, name: str, experiments: Sequence[Experiment]) -> Study:
    experiments = sorted(experiments, key=lambda experiment: experiment.steps)
    study = Study(name=name, experiments=[experiment.name for experiment in experiments])
    for label in comparison.verdicts:
        base = comparison.judged_against(label)
        usable, left_out = _usable(experiments, label, base)
        if len(experiments) < MIN_BUDGETS:
            study.problems[label] = f"it takes {MIN_BUDGETS} budgets or more"
        elif len(usable) < MIN_BUDGETS:
            study.problems[label] = left_out
        elif all(experiment.verdicts[label] == NO_VERDICT for experiment in usable):
            study.problems[label] = "neither optimizer beats the constant baseline"
        else:
            study.speedups[label] = _speedup(usable, label, base, comparison.error_rate)
            if left_out:
                study.left_out[label] = left_out
    return study


def _usable(
    experiments: Sequence[Experiment], label: str, base: str
) -> tuple[list[Experiment], str]:
    """Returns the budgets that count for both optimizers, and says why the others do not."""
    usable: list[Experiment] = []
    budgets: dict[str, list[str]] = {}
    for experiment in experiments:
        own, other = (experiment.optimizers[name].why_no_speedup for name in (label, base))
        reason = f"{label} {own}" if own else other and f"{base} {other}"
        if own and own == other:
            reason = f"each {own}"
        if not reason and usable and usable[-1].steps == experiment.steps:
            reason = f"the runs took {experiment.steps:,} steps, as at another budget"
        if reason:
            budgets.setdefault(reason, []).append(experiment.budget)
        else:
            usable.append(experiment)
    parts = [
        f"at {'every budget' if len(found) == len(experiments) else ', '.join(found)}, {reason}"
        for reason, found in budgets.items()
    ]
    return usable, "; ".join(parts)


def _speedup(budgets: Sequence[Experiment], label: str, base: str, error_rate: float) -> Speedup:
    last = budgets[-1]
    sign = 1 if last.direction == "min" else -1
    own, other = (
        sign * np.array([[run.test for run in e.optimizers[name].seeds] for e in budgets], float)
        for name in (label, base)
    )
    curves = ScoreCurves([e.steps for e in budgets], own, other, last.test_rows, error_rate)

    def with_time(steps: Ratio) -> dict[str, object]:
        time = in_time(steps, last.optimizers[label].pace, last.optimizers[base].pace)
        return steps.model_dump() | {"time": time}

    at_budgets = [
        BudgetSpeedup.model_validate(
            with_time(curves.at_budget(index)) | {"experiment": e.name, "steps": e.steps}
        )
        for index, e in enumerate(budgets)
    ]
    return Speedup.model_validate(with_time(curves.overall()) | {"budgets": at_budgets})


def in_time(steps: Ratio, own: Pace | None, base: Pace | None) -> Ratio | None:
    """Converts a ratio of steps. The interval also spans the rounds of the two timings."""
    if not (own and base and own.rounds and base.rounds):
        return None
    return Ratio(
        ratio=steps.ratio
        and steps.ratio * statistics.median(base.rounds) / statistics.median(own.rounds),
        low=steps.low and steps.low * min(base.rounds) / max(own.rounds),
        high=steps.high and steps.high * max(base.rounds) / min(own.rounds),
    )


def _combined(speedups: Sequence[Speedup]) -> Speedup:
    times = [speedup.time for speedup in speedups if speedup.time]
    return Speedup(
        **_geometric_mean(speedups).model_dump(),
        time=_geometric_mean(times) if len(times) == len(speedups) else None,
        budgets=[budget for speedup in speedups for budget in speedup.budgets],
    )


def _geometric_mean(ratios: Sequence[Ratio]) -> Ratio:
    """Averages the ends too, which allows for errors that the shared seeds make alike."""

    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return math.prod(known) ** (1 / len(known)) if len(known) == len(values) else None

    return Ratio(**{name: mean([getattr(r, name) for r in ratios]) for name in Ratio.model_fields})
