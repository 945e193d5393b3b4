"""What a plugin may read of result.json."""

from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict

Status = Literal["running", "finished", "failed", "interrupted", "pruned"]
FailureKind = Literal["diverged", "error", "killed"]


class Parent(BaseModel):
    """Where a run's first weights came from."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    path: str
    """A run folder or a file of weights. A relative path begins at the child's project."""
    weights_sha256: str
    run_id: str | None = None
    started_at: float | None = None
    """With `run_id`, this tells the run from a later one in its folder. Null for a bare file."""


class RunResult(Protocol):
    status: Status
    failure_kind: FailureKind | None
    error: str | None
    run_id: str | None
    steps: int
    best_step: int | None
    objective: float | None
    metrics: dict[str, dict[str, int | float | None]]
    exports: dict[str, dict[str, str]]
    stopped: dict[str, str] | None
    overrides: list[str]
    project: str
    objective_name: str
    direction: Literal["min", "max"]
    best_epoch: int | None
    monitors: dict[str, dict[str, Any]]
    training_seconds: float
    started_at: float
    ended_at: float | None
    changes: list[dict[str, Any]]
