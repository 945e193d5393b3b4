"""The statistics: intervals, paired differences and verdicts."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import BaseModel

USUAL_ERROR_RATE = 0.05
ERROR_RATE = 0.03
"""The test's level. Winners' scores are not quite normal, so 5% would be exceeded at times."""
WILD_SPREADS = 10
Verdict = Literal["better", "worse", "no detectable difference", "mixed", "no verdict"]
NO_DIFFERENCE: Verdict = "no detectable difference"
NO_VERDICT: Verdict = "no verdict"
Scores = Sequence[float | None]
"""One for each seed; None where the run failed."""


class Interval(BaseModel):
    mean: float
    low: float
    high: float


class Judgement(BaseModel):
    """One optimizer against the first."""

    verdict: Verdict
    difference: Interval | None = None
    """This one's score less the first's. Null when a seed failed or was wild, and ranks decided."""
    p_value: float | None = None
    """Two-sided, and multiplied by the number of comparisons."""
    wins: int = 0
    """The seeds on which it did better."""


def mean_interval(values: Sequence[float], rows: int) -> Interval:
    """Student's 95% interval, for two values or more."""
    return _student(values, _resolution(values, rows), 1, USUAL_ERROR_RATE)[0]


def judge(
    scores: Scores,
    first: Scores,
    direction: Literal["min", "max"],
    rows: int,
    comparisons: int,
    error_rate: float = USUAL_ERROR_RATE,
) -> Judgement:
    """A paired t-test, with Bonferroni's correction so that the interval shows the verdict.

    `rows` is the size of the test set.
    """
    sign = 1 if direction == "max" else -1
    # Leaving failed seeds out would flatter the optimizer that had them.
    merits = [-math.inf if score is None else sign * score for score in (*scores, *first)]
    finished = [score for score in (*scores, *first) if score is not None]
    count = len(scores)
    is_whole = len(finished) == len(merits) and not has_wild_seed(scores, first, direction, rows)
    values = finished if is_whole else [sign * rank for rank in _ranks(merits)]
    differences = [own - other for own, other in zip(values[:count], values[count:], strict=True)]
    least_sd = _resolution(finished, rows) if is_whole else 1.0
    interval, p_value = _student(differences, least_sd, comparisons, error_rate)
    verdict = NO_DIFFERENCE
    if interval.low > 0 or interval.high < 0:
        verdict = "better" if sign * interval.mean > 0 else "worse"
    return Judgement(
        verdict=verdict,
        difference=interval if is_whole else None,
        p_value=p_value,
        wins=sum(sign * difference > 0 for difference in differences),
    )


def has_wild_seed(
    scores: Scores, first: Scores, direction: Literal["min", "max"], rows: int
) -> bool:
    """Whether a run all but diverged. It would widen the interval more than it moves the mean,
    and so hide how much worse its optimizer is."""
    sign = 1 if direction == "min" else -1
    sides = [sorted(sign * s for s in side if s is not None) for side in (scores, first)]
    if min(map(len, sides)) < 3:
        return False
    spread = max(_resolution([*sides[0], *sides[1]], rows), *(side[-2] - side[0] for side in sides))
    return any(side[-1] - side[-2] > WILD_SPREADS * spread for side in sides)


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """Adds no error of its own, since the correction spans every experiment."""
    found = set(verdicts) - {NO_DIFFERENCE}
    if NO_VERDICT in found:  # The experiment that is missing might have pointed the other way.
        return NO_VERDICT
    return "mixed" if len(found) > 1 else next(iter(found), NO_DIFFERENCE)


def _resolution(scores: Sequence[float], rows: int) -> float:
    """One test row's share of the score. Seeds that agree more closely do so by luck, as when
    each is ahead by one row, and must not make a rounding error look certain."""
    return sorted(map(abs, scores))[len(scores) // 2] / rows


def _student(
    values: Sequence[float], least_sd: float, comparisons: int, error_rate: float
) -> tuple[Interval, float]:
    from scipy.special import stdtr, stdtrit

    count = len(values)
    mean = math.fsum(values) / count
    error = max(_sd(values, mean), least_sd, 1e-12 * abs(mean), 1e-300) / math.sqrt(count)
    margin = error * float(stdtrit(count - 1, 1 - error_rate / 2 / comparisons))
    p_value = min(1.0, 2 * comparisons * float(stdtr(count - 1, -abs(mean) / error)))
    return Interval(mean=mean, low=mean - margin, high=mean + margin), p_value


def _sd(values: Sequence[float], mean: float) -> float:
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)


def _ranks(values: Sequence[float]) -> list[float]:
    """Ties share the mean of their ranks."""
    return [sum(other < value for other in values) + values.count(value) / 2 for value in values]
