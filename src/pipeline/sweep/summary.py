"""The content of sweep.json."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from pipeline.record.files import without_credentials, write_text
from pipeline.record.formats import read_record
from pipeline.record.locate import SWEEP_FILE
from pipeline.record.result import Status

FORMAT = 1
DONE = ("finished", "failed", "pruned")


class Trial(BaseModel):
    number: int
    folder: str
    """Its run folder, within the sweep's. A pending trial has none yet."""
    overrides: list[str]
    settings: dict[str, Any] = {}
    """The values of the overrides that differ between trials, by key."""
    status: Literal["pending"] | Status = "pending"
    objective: float | None = None
    objective_name: str = ""
    direction: Literal["min", "max"] = "min"
    steps: int = 0
    error: str | None = None
    config_hash: str = ""
    """Tells a rerun that it has this point already."""

    @property
    def is_done(self) -> bool:
        return self.status in DONE


class Rank(BaseModel):
    """One point: the trials that differ in nothing but the seed."""

    settings: dict[str, Any]
    mean: float
    sd: float | None
    """The sample standard deviation over seeds; null for one seed."""
    trials: list[str]
    """The folders of the seeds that finished, best first."""
    missing: int = 0
    """Seeds that did not finish. Such a point ranks below every complete one."""


class Summary(BaseModel):
    model_config = ConfigDict(extra="allow")

    format: int = FORMAT
    status: Literal["running", "finished", "failed", "interrupted"] = "running"
    kind: Literal["grid", "search", "list", "other"] = "grid"
    """Where the points come from; `other` is a sweeper from another package."""
    run_id: str | None = None
    """MLflow's parent run; null until MLflow has been reached."""
    started_at: float = 0.0
    ended_at: float | None = None
    project: str = ""
    config_dir: str | None = None
    config_name: str | None = None
    overrides: list[str] = []
    winner: str | None = None
    """The folder of the best trial of the best point."""
    objective: float | None = None
    """The best point's mean."""
    objective_name: str = ""
    direction: Literal["min", "max"] = "min"
    reproduce: str | None = None
    """The shell command that trains the winner again."""
    ranking: list[Rank] = []
    trials: list[Trial] = []


def read_summary(folder: Path) -> Summary:
    return read_record(folder / SWEEP_FILE, Summary, "sweep")


def write_summary(folder: Path, summary: Summary) -> None:
    write_text(folder / SWEEP_FILE, without_credentials(summary.model_dump_json(indent=2)) + "\n")
