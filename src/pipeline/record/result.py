"""The content of result.json."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

FORMAT = 1
Status = Literal["running", "finished", "failed", "interrupted", "pruned"]


class Result(BaseModel):
    """JSON has no NaN, so a number that is not finite is stored as null."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    format: int = FORMAT
    status: Status = "running"
    run_id: str | None = None
    """MLflow's; null until MLflow has been reached."""
    steps: int = 0
    best_step: int | None = None
    best_epoch: int | None = None
    """From 0."""
    objective: float | None = None
    objective_name: str = ""
    direction: Literal["min", "max"] = "min"
    metrics: dict[str, dict[str, int | float | None]] = {}
    """Those of the kept weights, by eval spec."""
    exports: dict[str, dict[str, str]] = {}
    """Paths within the run folder, by export name and exporter."""
    error: str | None = None
    stopped: dict[str, str] | None = None
    """What ended training, as {"by": a monitor or a limit, "reason": ...}."""
    monitors: dict[str, dict[str, Any]] = {}
    """What each monitor reported at the end."""
    training_seconds: float = 0.0
    started_at: float = 0.0
    ended_at: float | None = None
    """Seconds since 1970."""
    project: str = ""
    """The folder that the run began in, against which relative paths are read."""
    overrides: list[str] = []
    changes: list[dict[str, Any]] = []
    """Settings changed on a resume, each as {"key", "old", "new", "step"}."""
    data_fingerprint: str = ""
    data_source: str = ""
