"""The content of comparison.json."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from pipeline.compare.verdict import USUAL_ERROR_RATE, Interval, Judgement, Verdict
from pipeline.credentials import hide_credentials
from pipeline.record.files import write_text
from pipeline.record.folder import COMPARISON_FILE
from pipeline.record.formats import read_record
from pipeline.record.status import State

FORMAT = 3
"""Format 1 tuned once, and trained that one winner on each seed."""


class Run(BaseModel):
    folder: str
    """Within the comparison's."""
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
    """Medians over the seeds. Times include the evaluations."""

    steps: int
    seconds_per_step: float | None = None
    """Null if runs may have trained together, and so have no times of their own."""
    seeds_on_target: int = 0
    steps_to_target: int | None = None
    """Null unless at least half of the seeds got there."""
    seconds_to_target: float | None = None
    trials_on_target: int = 0


class Standing(BaseModel):
    """One optimizer on one experiment."""

    space: dict[str, str]
    """What was searched in the end."""
    is_range_found: bool = False
    """Whether the rate's range was searched for, and not given."""
    problem: str | None = None
    """Why its best rate is not enclosed, which leaves it without a verdict."""
    trials: list[Run]
    """Those that could win, on all seeds."""
    extra_trials: list[Run] = []
    """Those that served to find the range."""
    winner: Run | None = None
    """Of the seeds' winners, the one with the median rate. Null when every trial failed."""
    settings: dict[str, Any] = {}
    """All of that winner's keys under `optimizer`."""
    reproduce: str | None = None
    seeds: list[Run] = []
    """The winner on each seed."""
    test: Interval | None = None
    """Over the seeds that finished, if two did."""
    other_metrics: dict[str, float] = {}
    against_first: Judgement | None = None
    pace: Pace | None = None

    def runs(self) -> list[tuple[str, Run]]:
        """Each run once, with its role."""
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
    target: float | None = None
    """The best value of the objective that most of the optimizers reach on every seed."""
    verdicts: dict[str, Verdict] = {}
    optimizers: dict[str, Standing]
    warnings: list[str] = []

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
    """Each other optimizer against the first, over all experiments."""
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


def read_comparison(folder: Path) -> Comparison:
    return read_record(folder / COMPARISON_FILE, Comparison, "comparison")


def write_comparison(folder: Path, comparison: Comparison) -> None:
    fields = _without_secrets(json.loads(comparison.model_dump_json()))
    write_text(folder / COMPARISON_FILE, json.dumps(fields, indent=2, ensure_ascii=False) + "\n")


def _without_secrets(value: Any) -> Any:
    """Typed overrides recur in commands and settings, so every text is looked at."""
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return hide_credentials(value) if isinstance(value, str) else value
