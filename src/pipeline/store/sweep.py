"""The content of sweep.json."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainSerializer

from pipeline.core.credentials import hide_credentials, without_credentials
from pipeline.core.errors import RunError
from pipeline.core.files import write_text
from pipeline.core.plugin.trainer import LIMITS
from pipeline.store.folder import SWEEP_FILE, RunFolder
from pipeline.store.lineage import SweepPins
from pipeline.store.result import FailureKind, State, Status, is_done, read_record

SEED, FOLD = "seed", "data.fold"
REPEATS = (SEED, FOLD)
"""Trials that differ only in these keys are repeats of one point."""
NAMED_TRIALS = 20


def as_stored(override: str) -> str:
    """Hides an override's credentials. MLflow's URI just loses them, so that it still works."""
    is_address = override.lstrip("+").startswith("tracking.uri=")
    return without_credentials(override) if is_address else hide_credentials(override)


Overrides = list[Annotated[str, PlainSerializer(as_stored)]]


class TrialRecord(BaseModel):
    number: int
    folder: str
    """Its run folder, within the sweep's. A pending trial has none yet."""
    overrides: Overrides
    settings: dict[str, Any] = {}
    """The values of the overrides that differ between trials, by key."""
    status: Literal["pending"] | Status = "pending"
    failure_kind: FailureKind | None = None
    objective: float | None = None
    objective_name: str = ""
    direction: Literal["min", "max"] = "min"
    steps: int = 0
    stopped_early: str | None = None
    """What ended a finished trial before its limit: a monitor's name, or `trainer`."""
    error: str | None = None
    code: str = ""
    """If the trials ran different code: this one's version of each file that differs."""

    @property
    def is_done(self) -> bool:
        return is_done(self.status, self.failure_kind)

    @property
    def has_ended(self) -> bool:
        """Whether it has ended. A killed trial has, although a resume continues it."""
        return self.status in ("finished", "pruned", "failed")


class Rank(BaseModel):
    """One point: the trials that differ in nothing but the seed and the fold."""

    settings: dict[str, Any]
    mean: float
    sd: float | None
    """The sample standard deviation over these repeats; null for one."""
    trials: list[str]
    """The folders of the repeats that finished, best first."""
    missing: int = 0
    """Repeats that did not finish. Such a point ranks below every complete one."""


class SweepSummary(State):
    kind: Literal["grid", "search", "list", "other"] = "grid"
    """Where the points come from; `other` is a sweeper from another package."""
    config_dir: str | None = None
    config_name: str | None = None
    overrides: Overrides = Field(default_factory=list)
    winner: str | None = None
    """The folder of the best trial of the best point."""
    objective: float | None = None
    """The best point's mean."""
    objective_name: str = ""
    direction: Literal["min", "max"] = "min"
    reproduce: str | None = None
    """The shell command that trains the winner again."""
    ranking: list[Rank] = Field(default_factory=list)
    trials: list[TrialRecord] = Field(default_factory=list)
    pins: SweepPins | None = None
    """Null in a sweep that an earlier release stored."""
    accepted_code: list[str] = Field(default_factory=list)
    """The digests of earlier code, which --changed-code has allowed beside the later code."""

    def code_of(self, row: Rank) -> str:
        """Returns the code versions that a point ran, or "" if all trials ran the same code."""
        labels = (trial.code for trial in self.trials if trial.code and trial.folder in row.trials)
        return ", ".join(dict.fromkeys(labels))

    def early_stops(self, rows: list[Rank]) -> list[str]:
        """Describes each point's early stops. Returns an empty list if no point had any."""
        early = {trial.folder: trial for trial in self.trials if trial.stopped_early}
        cells = []
        for row in rows:
            steps = [early[folder].steps for folder in row.trials if folder in early]
            if len(row.trials) > 1 and steps:
                cells.append(f"{len(steps)} of {len(row.trials)}")
            else:
                cells.append(f"at step {steps[0]:,}" if steps else "")
        return cells if any(cells) else []

    def code_caveat(self) -> str | None:
        folders: dict[str, list[str]] = {}
        for trial in self.trials:
            if trial.code:
                folders.setdefault(trial.code, []).append(trial.folder)
        listed = "; ".join(f"{code} in {name_trials(names)}" for code, names in folders.items())
        return f"The ranking mixes versions of the code: {listed}." if folders else None

    def caveat(self) -> str | None:
        """Returns a warning if the points' objectives cannot be compared."""
        losses = {
            repr({k: v for k, v in row.settings.items() if f"{k}.".startswith("model.loss.")})
            for row in self.ranking
        }
        if len(losses) < 2 or not self.objective_name.endswith("/loss"):
            return None
        return (
            f"model.loss varies, so each point's {self.objective_name} is another measure, and the "
            "ranking does not hold. Sweep with an objective such as validation/rmse or "
            "validation/accuracy."
        )

    def close(self, has_succeeded: bool) -> None:
        if has_succeeded:
            self.end()
        else:
            self.fail(RunError("Trials failed, or the winner's export did."))


def stopped_early(status: str, stopped: dict[str, str] | None) -> str | None:
    """Returns what ended a finished run, or None if it ran to its limit."""
    by = (stopped or {}).get("by")
    return by if status == "finished" and f"trainer.{by}" not in LIMITS else None


def name_trials(folders: list[str]) -> str:
    more = len(folders) - NAMED_TRIALS
    names = ", ".join(folders[:NAMED_TRIALS]) + (f" and {more:,} more" if more > 0 else "")
    return f"trials {names}" if folders[1:] else f"trial {names}"


def read_summary(folder: Path) -> SweepSummary:
    return read_record(folder / SWEEP_FILE, SweepSummary, "sweep")


def baseline_scores(folder: Path, summary: SweepSummary) -> dict[str, list[float]]:
    """Returns each baseline's objective on each repeat of the best point, as folds differ."""
    spec, _, metric = summary.objective_name.partition("/")
    runs = [RunFolder(folder / name) for row in summary.ranking[:1] for name in row.trials]
    scores: dict[str, list[float]] = {}
    for run in filter(RunFolder.holds_run, runs):
        for name, by_spec in run.read_result().baselines.items():
            score = by_spec.get(spec, {}).get(metric)
            if score is not None:
                scores.setdefault(name, []).append(score)
    return scores


def write_summary(folder: Path, summary: SweepSummary) -> None:
    write_text(folder / SWEEP_FILE, summary.model_dump_json(indent=2) + "\n")
