"""The content of comparison.json, and the statistics that turn scores into its verdicts."""

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from pipeline.core.credentials import hide_credentials
from pipeline.core.files import write_text
from pipeline.store.folder import COMPARISON_FILE
from pipeline.store.result import State, read_record

FORMAT = 3
"""Format 1 tuned once, and trained that one winner on each seed."""
USUAL_ERROR_RATE = 0.05
ERROR_RATE = 0.03
"""The test's level. Winners' scores are not quite normal, so 5% would be exceeded at times."""
OUTLIER_SPREADS = 10
MIN_BUDGETS = 3
"""A speed-up needs this many."""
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
    """The outcome of testing one optimizer against its base, or else against the first."""

    verdict: Verdict
    difference: Interval | None = None
    """Its score minus the other's. Null if a failed seed or an outlier made ranks decide."""
    p_value: float | None = None
    """Two-sided, and multiplied by the number of comparisons."""
    wins: int = 0
    """The seeds on which it did better."""
    reason: str | None = None
    """Why there is no verdict, or why it needed no test."""


class ComparedRun(BaseModel):
    folder: str
    """The run's folder, relative to the comparison's."""
    seed: int
    settings: dict[str, Any]
    """The values that were searched for."""
    validation: float | None = None
    test: float | None = None
    """Null for a failed run, and in a list of trials: only a winner's test score is read."""
    failure: Literal["diverged", "crashed"] | None = None
    error: str | None = None
    code: str = ""
    """If the runs differ in their code: this one's version of each file that differs."""


class Pace(BaseModel):
    """How long an optimizer's runs were, and what one step costs when it trains alone."""

    steps: int
    """The median over the seeds."""
    seconds_per_step: float | None = None
    """The median of the rounds. Formats 1 and 2 took it from the runs, with their evaluations."""
    rounds: list[float] = []
    """The mean seconds of a step in each round of the timing."""
    device: str | None = None
    state_bytes: int | None = None
    """The size of the tensors that the optimizer and its modifiers keep."""


class Ratio(BaseModel):
    """What the baseline needs for the same score, divided by what an optimizer needs."""

    ratio: float | None
    """Null if it lies outside the measured budgets. Then `low` or `high` is a bound."""
    low: float | None
    high: float | None
    """The interval over the seeds. An end is null if it lies outside the measured budgets."""


class BudgetSpeedup(Ratio):
    """The speed-up in steps, for the score that the optimizer has at one budget."""

    experiment: str
    steps: int
    time: Ratio | None = None


class Speedup(Ratio):
    """The speed-up in steps, over all budgets. Above 1, the optimizer needs fewer."""

    time: Ratio | None = None
    """The same in time. Null unless both optimizers were timed."""
    budgets: list[BudgetSpeedup]


class Study(BaseModel):
    """Experiments that differ only in their budget. Each mapping is by label."""

    name: str
    experiments: list[str]
    """Their names, from the smallest budget up."""
    speedups: dict[str, Speedup] = {}
    problems: dict[str, str] = {}
    """Why an optimizer has no speed-up."""
    left_out: dict[str, str] = {}
    """The budgets that a speed-up does not use, and why."""


class OptimizerResult(BaseModel):
    """The results of one optimizer on one experiment."""

    space: dict[str, str]
    """What was searched in the end."""
    is_range_found: bool = False
    """Whether the rate's range was searched for, and not given."""
    problem: str | None = None
    """Why its best rate was not found, which leaves it without a verdict."""
    trials: list[ComparedRun]
    """The trials that could win, on all seeds."""
    extra_trials: list[ComparedRun] = []
    """The trials that only served to find the rate's range."""
    winner: ComparedRun | None = None
    """Of the seeds' winners, the one with the median rate. Null when every trial failed."""
    settings: dict[str, Any] = {}
    """All of that winner's keys under `optimizer`."""
    groups: list[dict[str, Any]] = []
    """That winner's parameter groups, with the settings that took effect."""
    dropped: dict[str, Any] = {}
    """What the recipe sets for the optimizer or for stopping early, and this one did not get."""
    code: dict[str, str] = {}
    """The SHA-256 digest of each file that defines the optimizer or its modifiers."""
    reproduce: str | None = None
    seeds: list[ComparedRun] = []
    """The winner on each seed."""
    test: Interval | None = None
    """The test score over the seeds that finished, if at least two did."""
    other_metrics: dict[str, float] = {}
    against: str | None = None
    """The label that it is judged against, unless it is the first."""
    against_first: Judgement | None = None
    """The test against that label. Only a variant's is not against the first."""
    pace: Pace | None = None
    why_untimed: str | None = None
    why_no_speedup: str | None = None
    """Why its winners do not count as tuned and fully decayed at this budget."""

    def runs(self) -> list[tuple[str, ComparedRun]]:
        """Returns each run once, with its role."""
        won = {run.folder for run in self.seeds}
        others = [run for run in self.trials if run.folder not in won]
        roles = {"winner": self.seeds, "trial": others, "extra": self.extra_trials}
        return [(role, run) for role, runs in roles.items() for run in runs]

    @property
    def tunings(self) -> int:
        return len({run.seed for run in self.trials})

    @property
    def trials_per_seed(self) -> int:
        return round(len(self.trials) / max(1, self.tunings))


class Experiment(BaseModel):
    name: str
    recipe: str = ""
    """The name of the recipe, the suite's workload or the data."""
    swept: dict[str, Any] = {}
    """Its value of each key that made several experiments of that recipe."""
    study: str = ""
    """The name without the budget."""
    objective: str
    curve: str | None = None
    """The objective's metric under the eval spec that scores its rows most often."""
    metric: str
    """What the verdicts are about: the objective's metric, on the test set."""
    direction: Literal["min", "max"]
    test_rows: int
    budget: str = ""
    """The length of a run."""
    settings: dict[str, Any] = {}
    """The keys of the data, the model, the trainer and the scheduler."""
    baselines: dict[str, float | None] = {}
    """The metric of the constant answer, and of boosting if it was asked for."""
    scores_last_weights: bool = False
    """Whether the runs kept their last weights, for the sake of a speed-up, and not their best."""
    verdicts: dict[str, Verdict] = {}
    optimizers: dict[str, OptimizerResult]
    warnings: list[str] = []

    def against(self, label: str) -> str:
        return self.optimizers[label].against or next(iter(self.optimizers))

    @property
    def steps(self) -> int:
        """The length of the winners' runs, or 0 if none finished."""
        return max((s.pace.steps for s in self.optimizers.values() if s.pace), default=0)

    @property
    def curve_key(self) -> str:
        return self.curve or self.objective


class ComparisonRequest(BaseModel):
    """What was typed. A resume plans from it again."""

    optimizers: list[str]
    overrides: list[str] = []
    trials: int
    seeds: int
    config_dir: str | None = None
    suite: str | None = None
    workloads: dict[str, list[str]] = {}
    """The suite's overrides by workload, as they were at the start."""
    suite_sets_optimizers: bool = False
    """False in a comparison that began by setting aside the suite's `optimizer.` keys."""


class Comparison(State):
    format: int = FORMAT
    baseline: str
    """The first optimizer."""
    verdicts: dict[str, Verdict] = Field(default_factory=dict)
    """Each other optimizer's verdict, over all experiments."""
    against: dict[str, str] = Field(default_factory=dict)
    """Whom each was judged against: a variant's base if that was entered, or else the first."""
    speedups: dict[str, Speedup] = Field(default_factory=dict)
    """Each optimizer's speed-up, if it has one. Over several studies it is their geometric mean."""
    studies: list[Study] = Field(default_factory=list)
    request: ComparisonRequest
    earlier_budgets: list[tuple[int, int]] = Field(default_factory=list)
    """The trials and the seeds that it had before each extension."""
    error_rate: float = USUAL_ERROR_RATE
    """The level of the test, over all verdicts."""
    versions: dict[str, list[str]] = Field(default_factory=dict)
    """Of Python, libraries and plugins. Each has one, unless it changed between the runs."""
    accepted_code: list[str] = Field(default_factory=list)
    """The digests of earlier code, which --changed-code has allowed beside the later code."""
    experiments: list[Experiment] = Field(default_factory=list)

    def clear_results(self) -> None:
        self.verdicts, self.speedups, self.studies, self.experiments = {}, {}, [], []

    def judged_against(self, label: str) -> str:
        """Earlier releases stored no `against`, and judged all against the first."""
        return self.against.get(label, self.baseline)


def read_comparison(folder: Path) -> Comparison:
    return read_record(folder / COMPARISON_FILE, Comparison, "comparison")


def write_comparison(folder: Path, comparison: Comparison) -> None:
    fields = _without_secrets(json.loads(comparison.model_dump_json()))
    write_text(folder / COMPARISON_FILE, json.dumps(fields, indent=2, ensure_ascii=False) + "\n")


def _without_secrets(value: Any) -> Any:
    """Hides credentials in every text, since typed overrides recur in commands and settings."""
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return hide_credentials(value) if isinstance(value, str) else value


def mean_interval(values: Sequence[float], rows: int) -> Interval:
    """Returns Student's 95% interval for the mean of two values or more."""
    return _student(values, _resolution(values, rows), 1, USUAL_ERROR_RATE)[0]


def judge(
    scores: Scores,
    first: Scores,
    direction: Literal["min", "max"],
    rows: int,
    comparisons: int,
    error_rate: float = USUAL_ERROR_RATE,
) -> Judgement:
    """Tests the scores against the first optimizer's with a paired t-test.

    Bonferroni's correction widens the interval too, so that it agrees with the verdict. `rows` is
    the size of the test set.
    """
    sign = 1 if direction == "max" else -1
    # Leaving failed seeds out would flatter the optimizer that had them.
    merits = [-math.inf if score is None else sign * score for score in (*scores, *first)]
    finished = [score for score in (*scores, *first) if score is not None]
    count = len(scores)
    is_whole = len(finished) == len(merits) and not _has_outlier(scores, first, direction, rows)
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


def _has_outlier(
    scores: Scores, first: Scores, direction: Literal["min", "max"], rows: int
) -> bool:
    """Whether one seed scored far worse than the rest, as when a run almost diverged.

    It would widen the interval more than it moves the mean, and so hide a worse optimizer.
    """
    sign = 1 if direction == "min" else -1
    sides = [sorted(sign * s for s in side if s is not None) for side in (scores, first)]
    if min(map(len, sides)) < 3:
        return False
    spread = max(_resolution([*sides[0], *sides[1]], rows), *(side[-2] - side[0] for side in sides))
    return any(side[-1] - side[-2] > OUTLIER_SPREADS * spread for side in sides)


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """Combines the experiments' verdicts. They are already corrected for their number."""
    found = set(verdicts) - {NO_DIFFERENCE}
    if NO_VERDICT in found:  # The experiment that is missing might have pointed the other way.
        return NO_VERDICT
    return "mixed" if len(found) > 1 else next(iter(found), NO_DIFFERENCE)


def _resolution(scores: Sequence[float], rows: int) -> float:
    """Returns one test row's share of the score, which serves as the least standard deviation.

    Seeds that agree more closely do so by luck, and must not make a tiny difference look certain.
    """
    return sorted(map(abs, scores))[len(scores) // 2] / rows


def _student(
    values: Sequence[float], least_sd: float, comparisons: int, error_rate: float
) -> tuple[Interval, float]:
    from scipy.special import stdtr, stdtrit

    count = len(values)
    mean = math.fsum(values) / count
    error = max(statistics.stdev(values), least_sd, 1e-12 * abs(mean), 1e-300) / math.sqrt(count)
    margin = error * float(stdtrit(count - 1, 1 - error_rate / 2 / comparisons))
    p_value = min(1.0, 2 * comparisons * float(stdtr(count - 1, -abs(mean) / error)))
    return Interval(mean=mean, low=mean - margin, high=mean + margin), p_value


def _ranks(values: Sequence[float]) -> list[float]:
    """Returns each value's rank. Ties share the mean of their ranks."""
    return [sum(other < value for other in values) + values.count(value) / 2 for value in values]
