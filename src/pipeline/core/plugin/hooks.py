"""The three hooks that a plugin may implement."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from pipeline.core.plugin.config import Config, RunResult
    from pipeline.core.plugin.spec import Spec

PROJECT_NAME = "experiment_pipeline"

hookspec = pluggy.HookspecMarker(PROJECT_NAME)
hookimpl = pluggy.HookimplMarker(PROJECT_NAME)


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
    """Fires before training, in one process of the run; again when a run is resumed."""


@hookspec
def pipeline_run_finished(context: RunContext) -> None:
    """Fires once the status is set, after the exports; on failure and interruption too."""
