"""The three hooks that a plugin may implement."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import pluggy

if TYPE_CHECKING:
    from pipeline.core.plugin.config import Config, FailureKind, Status
    from pipeline.core.plugin.spec import Spec

PROJECT_NAME = "experiment_pipeline"

hookspec = pluggy.HookspecMarker(PROJECT_NAME)
hookimpl = pluggy.HookimplMarker(PROJECT_NAME)


class RunResult(Protocol):
    """The part of result.json that a plugin may read."""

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


@dataclass(frozen=True)
class RunContext:
    path: Path
    """The run folder."""
    config: Config
    result: RunResult
    """The content of result.json at this moment."""


@hookspec
def pipeline_components() -> dict[str, type[Spec]]:  # type: ignore[empty-body]
    """Returns this plugin's specs by name. Fires once, at discovery."""


@hookspec
def pipeline_run_started(context: RunContext) -> None:
    """Fires before training, in one process of the run, and again when the run is resumed."""


@hookspec
def pipeline_run_finished(context: RunContext) -> None:
    """Fires after the exports, once the status is set. It fires for a failed or stopped run too."""
