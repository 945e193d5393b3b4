"""The content of result.json."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field

from pipeline.plugin.result import Parent
from pipeline.record.status import State
from pipeline.record.status import Status as Status

FORMAT = 3


class Result(State):
    """JSON has no NaN, so a number that is not finite is stored as null."""

    format: int = FORMAT
    """Also covers config.yaml, so it is raised only by a resume, which rewrites that file."""
    steps: int = 0
    best_step: int | None = None
    best_epoch: int | None = None
    """From 0."""
    objective: float | None = None
    objective_name: str = ""
    direction: Literal["min", "max"] = "min"
    metrics: dict[str, dict[str, int | float | None]] = Field(default_factory=dict)
    """Those of the kept weights, by eval spec."""
    baselines: dict[str, dict[str, dict[str, int | float | None]]] = Field(default_factory=dict)
    """The same for simple predictors, by their name."""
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
    training_seconds: float = 0.0
    overrides: list[str] = Field(default_factory=list)
    changes: list[dict[str, Any]] = Field(default_factory=list)
    """Settings changed on a resume, each as {"key", "old", "new", "step"}."""
    data_fingerprint: str = ""
    data_source: str = ""
    eval_fingerprints: dict[str, str] = Field(default_factory=dict)
    """For the eval specs that have a path of their own."""
    parent: Parent | None = None
    """Where a warm start took its first weights."""
    split_version: int = 1
    """From 2, copies share a split and a parent's rows keep theirs."""
    keeps_code: bool = False
    """False for a run of an earlier release, whose code is unknown."""
    code: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 digest of each file of the project that it imported. code/ holds the copies."""
    unused_code: list[str] = Field(default_factory=list)
    """Those of the files that took no part in it, such as another optimizer's plugin."""
    code_changes: list[dict[str, Any]] = Field(default_factory=list)
    """Files that differed on a resume, each as {"file", "old", "new", "step"}."""

    @property
    def used_code(self) -> dict[str, str]:
        return {file: digest for file, digest in self.code.items() if file not in self.unused_code}

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of all that the run has read, by the config key that names it."""
        own = {f"eval.{name}": value for name, value in self.eval_fingerprints.items()}
        return {"data": self.data_fingerprint, **own} if self.data_fingerprint else {}


def differing_data(results: Iterable[Result]) -> set[str]:
    """The config keys, such as `data`, under which these runs did not all read the same."""
    pairs = {pair for result in results for pair in result.fingerprints.items()}
    return {key for key, count in Counter(key for key, _ in pairs).items() if count > 1}
