"""The one state machine, for runs, sweeps and comparisons.

running -> finished | pruned | interrupted | failed (diverged, error or killed); a resume leads
from any of them back to running.
"""

import time
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, model_validator

from pipeline.credentials import hide_credentials
from pipeline.errors import RunError, UserError
from pipeline.plugin.result import FailureKind as FailureKind
from pipeline.plugin.result import Status as Status
from pipeline.processes import Killed

# Format 1 had no failure_kind, so its migration has only the message to go by.
_FORMAT_1_KILLS = ("Its process died without a word", "Killed by SIGKILL")


class Diverged(RunError):
    """The loss is no longer finite."""


def is_done(status: str, failure_kind: FailureKind | None) -> bool:
    """Whether it has an outcome of its own. All else goes on from its checkpoint on a resume."""
    return status in ("finished", "pruned") or (status == "failed" and failure_kind != "killed")


def describe(error: BaseException) -> str:
    is_explained = isinstance(error, UserError | RunError)
    return str(error) if is_explained else f"{type(error).__name__}: {error}"


class State(BaseModel):
    """What result.json, sweep.json and comparison.json share."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    format: int = 3
    status: Status = "running"
    failure_kind: FailureKind | None = None
    error: str | None = None
    run_id: str | None = None
    """MLflow's; null until MLflow has been reached."""
    started_at: float = 0.0
    ended_at: float | None = None
    """Seconds since 1970."""
    project: str = ""
    """The folder that it began in, against which relative paths are read."""

    @property
    def is_complete(self) -> bool:
        return self.status in ("finished", "pruned")

    @property
    def is_done(self) -> bool:
        return is_done(self.status, self.failure_kind)

    def start(self) -> None:
        self.status, self.failure_kind, self.error, self.ended_at = "running", None, None, None

    def end(self, status: Literal["finished", "pruned", "interrupted"] = "finished") -> None:
        self.status, self.failure_kind, self.error, self.ended_at = status, None, None, time.time()

    def fail(self, error: BaseException, hide: Callable[[str], str] = hide_credentials) -> None:
        if isinstance(error, KeyboardInterrupt):
            return self.end("interrupted")
        kinds: dict[type, FailureKind] = {Diverged: "diverged", Killed: "killed"}
        self.status, self.failure_kind = "failed", kinds.get(type(error), "error")
        self.error, self.ended_at = hide(describe(error)), time.time()

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.get("status") != "failed":
            return fields
        error = fields.get("error") or ""
        kind = "diverged" if error.startswith("Training diverged") else "error"
        is_rank_killed = error.startswith("Rank ") and error.endswith(" was killed by SIGKILL.")
        if is_rank_killed or error.startswith(_FORMAT_1_KILLS):
            kind = "killed"
        return fields | {"failure_kind": fields.get("failure_kind") or kind}
