"""The content of result.json, and the status that runs, sweeps and comparisons share.

Each begins as `running`, and ends as `finished`, `pruned`, `interrupted` or `failed`. A resume
leads from any of these back to `running`.
"""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from pipeline.core.console import short_path
from pipeline.core.credentials import hide_credentials
from pipeline.core.errors import RunError, UserError
from pipeline.core.plugin.config import FailureKind as FailureKind
from pipeline.core.plugin.config import Fork, Parent
from pipeline.core.plugin.config import Status as Status
from pipeline.core.processes import Killed

FORMAT = 3
Record = TypeVar("Record", bound=BaseModel)
# Format 1 had no failure_kind, so its migration has only the message to go by.
_FORMAT_1_KILLS = ("Its process died without a word", "Killed by SIGKILL")


class Diverged(RunError):
    """The loss is no longer finite."""


def is_done(status: str, failure_kind: FailureKind | None) -> bool:
    """Returns whether it ended by itself. A resume continues any other from its checkpoint."""
    return status in ("finished", "pruned") or (status == "failed" and failure_kind != "killed")


def describe(error: BaseException) -> str:
    is_explained = isinstance(error, UserError | RunError)
    return str(error) if is_explained else f"{type(error).__name__}: {error}"


class State(BaseModel):
    """The fields that result.json, sweep.json and comparison.json share."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    format: int = FORMAT
    status: Status = "running"
    failure_kind: FailureKind | None = None
    error: str | None = None
    run_id: str | None = None
    """The ID in MLflow, or null until MLflow has been reached."""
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


class Result(State):
    """A run's outcome. JSON has no NaN, so a number that is not finite is stored as null.

    Its `format` also covers config.yaml, so only a resume, which rewrites that file, raises it.
    """

    steps: int = 0
    best_step: int | None = None
    best_epoch: int | None = None
    """Epochs are counted from 0."""
    objective: float | None = None
    objective_name: str = ""
    direction: Literal["min", "max"] = "min"
    metrics: dict[str, dict[str, int | float | None]] = Field(default_factory=dict)
    """The scores of the kept weights, by eval spec."""
    baselines: dict[str, dict[str, dict[str, int | float | None]]] = Field(default_factory=dict)
    """The scores of simple predictors, by the predictor's name and then by eval spec."""
    warnings: list[str] = Field(default_factory=list)
    """What may make the scores misleading: first the data's, then the baselines'."""
    exports: dict[str, dict[str, str]] = Field(default_factory=dict)
    """Paths within the run folder, by export name and exporter."""
    serving: dict[str, Any] | None = None
    """For a user's LightningModule, the route from given rows to its answers."""
    stopped: dict[str, str] | None = None
    """What ended training, as {"by": a monitor or a limit, "reason": ...}."""
    monitors: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """What each monitor reported at the end."""
    optimizer_groups: list[dict[str, Any]] = Field(default_factory=list)
    """The groups when training began, each as {"optimizer", "parameters", "size", "settings"}."""
    training_seconds: float = 0.0
    shared_steps: int = 0
    """How many of its steps so far the schedule shares with every run of a larger budget."""
    trunk: dict[str, Any] | None = None
    """The shorter trial of its sweep that trained its first steps, as {"trial", "step"}."""
    overrides: list[str] = Field(default_factory=list)
    changes: list[dict[str, Any]] = Field(default_factory=list)
    """Settings changed on a resume, each as {"key", "old", "new", "step"}."""
    data_fingerprint: str = ""
    data_source: str = ""
    eval_fingerprints: dict[str, str] = Field(default_factory=dict)
    """The fingerprints of the eval specs that have a path of their own."""
    parent: Parent | None = None
    """Where a warm start took its first weights."""
    fork: Fork | None = None
    """Where a fork took its whole state. history.yaml has the settings of the earlier steps."""
    split_version: int = 1
    """From version 2, identical rows share a split, and a parent run's rows keep theirs."""
    keeps_code: bool = False
    """False for a run of an earlier release, whose code is unknown."""
    code: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 digest of each file of the project that it imported. code/ holds the copies."""
    unused_code: list[str] = Field(default_factory=list)
    """The imported files that took no part in the run, such as another optimizer's plugin."""
    code_changes: list[dict[str, Any]] = Field(default_factory=list)
    """Files that differed on a resume, each as {"file", "old", "new", "step"}."""

    @property
    def keeps_parents_weights(self) -> bool:
        """Whether this is a fork that trained on, and whose best step is still its parent's."""
        return bool(self.fork and self.best_step and self.best_step <= self.fork.step < self.steps)

    @property
    def used_code(self) -> dict[str, str]:
        return {file: digest for file, digest in self.code.items() if file not in self.unused_code}

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each dataset that the run read, by the config key that names it."""
        own = {f"eval.{name}": value for name, value in self.eval_fingerprints.items()}
        return {"data": self.data_fingerprint, **own} if self.data_fingerprint else {}


def differing_data(results: Iterable[Result]) -> set[str]:
    """Returns the config keys, such as `data`, under which these runs read different data."""
    pairs = {pair for result in results for pair in result.fingerprints.items()}
    return {key for key, count in Counter(key for key, _ in pairs).items() if count > 1}


def require_known_format(file: Path, found: int, newest: int) -> None:
    if found > newest:
        raise UserError(
            f"{short_path(file)} has format {found}, and this release reads up to format "
            f"{newest}. Upgrade experiment-pipeline."
        )


def read_record(file: Path, model: type[Record], kind: str) -> Record:
    try:
        fields = json.loads(file.read_bytes())
        require_known_format(file, fields["format"], model.model_fields["format"].default)
        return model.model_validate(fields)
    except FileNotFoundError:
        folder = short_path(file.parent)
        raise UserError(f"{folder} is not a {kind}: it has no {file.name}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{short_path(file)} is damaged: {error}") from error
