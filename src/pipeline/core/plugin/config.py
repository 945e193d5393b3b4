"""The validated config of one run, and its top-level options."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, SerializeAsAny

from pipeline.core.credentials import hide_credentials, hide_secrets
from pipeline.core.plugin.data import SPLIT_VERSION, DataSpec
from pipeline.core.plugin.evaluation import EvalSpec
from pipeline.core.plugin.exporter import ExporterSpec
from pipeline.core.plugin.model import ModelSpec
from pipeline.core.plugin.modifier import ModifierSpec
from pipeline.core.plugin.monitor import MonitorSpec
from pipeline.core.plugin.optimizer import OptimizerSpec, SchedulerSpec
from pipeline.core.plugin.spec import Options, Spec
from pipeline.core.plugin.trainer import TrainerSpec

Status = Literal["running", "finished", "failed", "interrupted", "pruned"]
FailureKind = Literal["diverged", "error", "killed"]
LIST_KINDS = ("modifier", "monitor", "eval", "exporter")
TRAINING_LOSS = "train/loss"
DEFAULT_OBJECTIVE = "validation/loss"


class Parent(BaseModel):
    """Where a run's first weights came from."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    path: str
    """A run folder or a file of weights. A relative path starts at the new run's project."""
    weights_sha256: str
    run_id: str | None = None
    started_at: float | None = None
    """With `run_id`, this tells the parent from a later run in its folder. A file has none."""


class Fork(BaseModel):
    """The run and the step at which a fork began."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    path: str
    """The parent's folder. A relative path starts at the fork's project."""
    step: int
    run_id: str | None = None
    started_at: float = 0.0
    """With `run_id`, this tells the parent from a later run in its folder."""
    changes: list[dict[str, Any]] = []
    """How the fork's settings differ from those of that step, each as {"key", "old", "new"}."""


class CheckpointOptions(Options):
    every_n_steps: int | None = Field(None, ge=1)
    """Save after every n updates."""
    every_seconds: float | None = Field(60, gt=0)
    """Save when this much time has passed. A run also saves when it ends or is interrupted."""
    keep: int = Field(2, ge=2)
    """How many checkpoints to keep. An older one is used if the newest is damaged."""
    keep_steps: list[PositiveInt] = Field(default_factory=list)
    """Also save at these steps, and keep those checkpoints, so that a fork replays nothing."""


class TrackingOptions(Options):
    uri: str | None = None
    """MLflow's store. Null: MLFLOW_TRACKING_URI, or else SQLite in runs/mlflow.db."""
    experiment: str | None = None
    """The MLflow experiment. Null: MLFLOW_EXPERIMENT_NAME, or else the project folder's name."""
    run_name: str | None = None
    """The run's name in MLflow. Null: the run folder's name."""
    tags: dict[str, str | bool] = Field(default_factory=dict)
    """Tags for the MLflow run. Add one with +tracking.tags.KEY=VALUE."""
    git_diff: bool = True
    """Record the uncommitted diff of tracked files, in the run's folder."""
    upload_git_diff: bool = False
    """Send MLflow that diff, and a registered run's code/. They may hold uncommitted work."""
    log_every_n_steps: int = Field(50, ge=1)
    """`train/loss` is the weighted mean over this many updates."""
    system_metrics: bool = False
    """Log CPU, memory and GPU use to MLflow while the run trains."""


class TopLevelOptions(Options):
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the initial weights, the batch order and dropout, but not the split."""
    objective: str = DEFAULT_OBJECTIVE
    """SPEC/METRIC, which picks the weights to keep. With train/loss the last ones are kept.
    Unless you set it, it is what your ModelCheckpoint watches, if you have one."""
    direction: Literal["min", "max"] | None = None
    """Which way the objective improves. Null: as its metric or your ModelCheckpoint says."""
    export_name: str = Field("final", pattern=r"^\w[\w.-]*$")
    """The folder under export/ for the kept weights."""
    baseline: Literal["constant", "boosting", "none"] = "constant"
    """What to score beside the model: the best constant answer, or gradient boosting too."""
    checkpoint: CheckpointOptions = Field(default_factory=lambda: CheckpointOptions())
    tracking: TrackingOptions = Field(default_factory=lambda: TrackingOptions())


class Origin(NamedTuple):
    """Records where a config's values came from."""

    picked: tuple[str, ...]
    """The keys that the user set, on the command line or in a preset or a recipe."""
    references: dict[str, str]
    """The text to store for each key whose value came from the environment or the run's folder."""
    has_first_defaults: bool = False
    """Whether the run or its sweep began under the first release's defaults. Early stopping then
    acts on any schedule and module, and the objective does not follow a ModelCheckpoint."""
    directions: Mapping[str, Literal["min", "max"]] = {}
    """Each objective's direction, as a run has recorded it or the project declares it."""


class Lineage(NamedTuple):
    """What was fixed when the run or its sweep began, and must stay the same on a resume."""

    parent: Parent | None = None
    split_version: int = SPLIT_VERSION
    stored_in: Path | None = None
    """The folder of a warm-started run, which records how its parent's rows were split."""
    fork: Fork | None = None
    fork_source: Path | None = None
    """For a fork that has no folder yet, a run that has a checkpoint of the fork's step."""
    keeps_trunk: bool = False
    """Whether to keep the checkpoint from which a sweep's longer trials go on. It is not stored."""


class Config(TopLevelOptions):
    data: SerializeAsAny[DataSpec]
    model: SerializeAsAny[ModelSpec]
    trainer: SerializeAsAny[TrainerSpec]
    optimizer: SerializeAsAny[OptimizerSpec]
    modifier: dict[str, SerializeAsAny[ModifierSpec]]
    """In the order in which they are applied."""
    scheduler: SerializeAsAny[SchedulerSpec]
    monitor: dict[str, SerializeAsAny[MonitorSpec]]
    eval: dict[str, SerializeAsAny[EvalSpec]]
    exporter: dict[str, SerializeAsAny[ExporterSpec]]
    overrides: tuple[str, ...] = Field((), exclude=True)
    """What the user typed. It is stored in result.json, not in config.yaml."""
    origin: Origin = Field(Origin((), {}), exclude=True)
    lineage: Lineage = Field(Lineage(), exclude=True)

    def specs(self) -> Iterator[tuple[str, Spec]]:
        """Yields each component with its config key, such as `model` or `monitor.progress`."""
        for kind, value in self:
            if isinstance(value, Spec):
                yield kind, value
            elif kind in LIST_KINDS:
                yield from ((f"{kind}.{name}", spec) for name, spec in value.items())

    @property
    def kept_steps(self) -> set[int]:
        """The steps whose checkpoints stay. A fork keeps its first, so that it can be rerun."""
        fork = self.lineage.fork
        first = [fork.step] if fork else []
        return {*self.checkpoint.keep_steps, *first}

    def picked(self, key: str) -> bool:
        """Returns whether the user set this key or one below it."""
        return any(is_within(picked, key) for picked in self.origin.picked)

    def with_directions(self, directions: Mapping[str, Literal["min", "max"]]) -> "Config":
        origin = self.origin._replace(directions={**self.origin.directions, **directions})
        return self.model_copy(update={"origin": origin})

    def with_lineage(self, **fields: Any) -> "Config":
        return self.model_copy(update={"lineage": self.lineage._replace(**fields)})

    def overrides_with_credentials(self) -> list[str]:
        """Returns the overrides that hold credentials, which config.yaml leaves out."""
        return [text for text in self.overrides if hide_credentials(text) != text]

    def hide(self, text: str) -> str:
        """Hides credentials in the text, and replaces environment values with references."""
        return hide_secrets(text, self.origin.references.values())

    def as_dict(self) -> dict[str, Any]:
        # A run without modifiers has no such key, and so equals one from before they existed.
        unused = None if self.modifier else {"modifier"}
        return self.model_dump(mode="json", warnings=False, exclude=unused)


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings under dotted keys, as overrides name them."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_within(key: str, group: str) -> bool:
    """Returns whether a dotted key is `group` or lies below it."""
    return f"{key}.".startswith(f"{group}.")
