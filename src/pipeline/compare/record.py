"""The content of comparison.json."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from pipeline.compare.verdict import Interval, Judgement, Verdict
from pipeline.record.files import without_credentials, write_text
from pipeline.record.folder import COMPARISON_FILE
from pipeline.record.formats import read_record
from pipeline.record.status import State

FORMAT = 1


class Run(BaseModel):
    folder: str
    """Within the comparison's."""
    seed: int
    settings: dict[str, Any]
    """The values that were searched for."""
    validation: float | None = None
    test: float | None = None
    """Null for a failed run, and for a tuning trial, whose test score is never read."""
    failure: Literal["diverged", "crashed"] | None = None
    error: str | None = None


class Pace(BaseModel):
    """Medians over the seeds. Times include the evaluations."""

    steps: int
    seconds_per_step: float
    seeds_on_target: int = 0
    steps_to_target: int | None = None
    """Null unless at least half of the seeds got there."""
    seconds_to_target: float | None = None
    trials_on_target: int = 0


class Standing(BaseModel):
    """One optimizer on one experiment."""

    space: dict[str, str]
    trials: list[Run]
    winner: Run | None = None
    """Null when every trial failed."""
    reproduce: str | None = None
    seeds: list[Run] = []
    test: Interval | None = None
    """Over the seeds that finished, if two did."""
    other_metrics: dict[str, float] = {}
    against_first: Judgement | None = None
    pace: Pace | None = None


class Experiment(BaseModel):
    name: str
    objective: str
    metric: str
    """What the verdicts are about: the objective's metric, on the test set."""
    direction: Literal["min", "max"]
    test_rows: int
    target: float | None = None
    """The best value of the objective that most of the optimizers reach on every seed."""
    verdicts: dict[str, Verdict] = {}
    optimizers: dict[str, Standing]
    warnings: list[str] = []


class Request(BaseModel):
    """What was typed. A resume plans from it again."""

    optimizers: list[str]
    overrides: list[str] = []
    trials: int
    seeds: int
    config_dir: str | None = None


class Comparison(State):
    format: int = FORMAT
    baseline: str
    """The first optimizer."""
    verdicts: dict[str, Verdict] = Field(default_factory=dict)
    """Each other optimizer against the first, over all experiments."""
    request: Request
    experiments: list[Experiment] = Field(default_factory=list)


def read_comparison(folder: Path) -> Comparison:
    return read_record(folder / COMPARISON_FILE, Comparison, "comparison")


def write_comparison(folder: Path, comparison: Comparison) -> None:
    text = without_credentials(comparison.model_dump_json(indent=2))
    write_text(folder / COMPARISON_FILE, text + "\n")
