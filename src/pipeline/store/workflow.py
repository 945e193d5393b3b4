"""The content of workflow.json, and of the record that each stage leaves in .stages/.

A workflow's folder holds the stages that it ran. Those that it reused lie in earlier workflows'
folders. Paths in these records start at the project.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from pipeline.core.errors import UserError
from pipeline.core.files import write_text
from pipeline.store.folder import STAGE_RECORDS, WORKFLOW_FILE
from pipeline.store.inventory import Inventory
from pipeline.store.locate import RUNS
from pipeline.store.result import FORMAT, State, read_record

SHARED = RUNS / ".workflows"
"""Holds the locks and the cached digests of all workflows, and no result."""
StageStatus = Literal[
    "pending", "running", "reused", "finished", "failed", "refused", "skipped", "interrupted"
]


class StageResult(BaseModel):
    """What a stage gives to the stages after it."""

    model_config = ConfigDict(defer_build=True)

    path: str
    """What ${stage:NAME} stands for: a folder, a file, or a model's address in the registry."""
    digest: str
    """Equal for two results with the same content, wherever they lie."""
    scores: dict[str, float | None] = Field(default_factory=dict)
    objective_name: str = ""
    objective: float | None = None
    direction: Literal["min", "max"] = "min"
    data_fingerprint: str = ""


class StageRecord(State):
    """One attempt at a stage. Only a `finished` one is ever reused."""

    name: str
    kind: str
    key: str
    """The digest of its kind, its resolved settings and its upstream results."""
    folder: str
    is_forced: bool = False
    settings: dict[str, Any] = Field(default_factory=dict)
    """They are stored without secrets, and only serve to say what has changed."""
    upstream: dict[str, StageResult] = Field(default_factory=dict)
    named: list[str] = Field(default_factory=list)
    """The files, folders and patterns that its settings name."""
    inputs: dict[str, str] = Field(default_factory=dict)
    """The state of all that it depends on, under names such as `path raw.csv`, `package numpy`."""
    outputs: dict[str, str] = Field(default_factory=dict)
    """The state of what it made, under names of the same kinds."""
    result: StageResult | None = None
    seconds: float = 0.0

    @property
    def file(self) -> Path:
        folder = Path(self.folder)
        return folder.parent / STAGE_RECORDS / f"{folder.name}.{self.key}.json"

    def save(self) -> None:
        Inventory(Path(self.folder).parent).add(self.file)
        write_text(self.file, self.model_dump_json(indent=2) + "\n")


class StageOutcome(BaseModel):
    """What became of one stage, on one branch, in one workflow."""

    model_config = ConfigDict(defer_build=True)

    name: str
    kind: str
    branch: dict[str, str] = Field(default_factory=dict)
    """The values of the swept overrides that reach it, by key."""
    after: list[str] = Field(default_factory=list)
    """The labels of the stages that it refers to."""
    status: StageStatus = "pending"
    reason: str = ""
    """Why it ran."""
    error: str | None = None
    folder: str | None = None
    record: str | None = None
    """The file of its StageRecord."""
    made_from: list[str] = Field(default_factory=list)
    """The upstream results that it read when it ran."""
    data: dict[str, str] = Field(default_factory=dict)
    """The digest of each file and upstream result that it read, apart from code."""
    result: StageResult | None = None
    seconds: float | None = None

    @property
    def label(self) -> str:
        return label_of(self.name, self.branch)


def label_of(name: str, branch: dict[str, str]) -> str:
    values = " ".join(f"{key}={value}" for key, value in branch.items())
    return f"{name} [{values}]" if values else name


class WorkflowRecord(State):
    format: int = FORMAT
    name: str
    overrides: list[str] = Field(default_factory=list)
    stages: list[StageOutcome] = Field(default_factory=list)
    """Each comes after those that it refers to."""
    model: str | None = None
    """The run that the workflow stands for, if its training stages end in exactly one."""
    objective: float | None = None
    objective_name: str = ""
    direction: Literal["min", "max"] = "min"

    def datasets(self) -> list[tuple[str, str, str]]:
        """Returns the label of each stage with the path and the digest of each of its inputs."""
        return [(stage.label, *item) for stage in self.stages for item in stage.data.items()]

    def branches(self) -> dict[str, list[StageOutcome]]:
        """Returns the branches of each stage that has several with scores, the best first."""
        by_name: dict[str, list[StageOutcome]] = {}
        for stage in self.stages:
            if stage.result and stage.result.scores:
                by_name.setdefault(stage.name, []).append(stage)
        for stages in by_name.values():
            results = [stage.result for stage in stages if stage.result]
            if are_comparable(results):
                stages.sort(key=lambda stage: _cost(stage.result))
        return {name: stages for name, stages in by_name.items() if stages[1:]}


def are_comparable(results: list[StageResult]) -> bool:
    """Returns whether all have the same objective, measured on the same data."""
    kinds = {(each.objective_name, each.direction, each.data_fingerprint) for each in results}
    return len(kinds) == 1 and all(each.objective is not None for each in results)


def best_of(results: list[StageResult]) -> StageResult | None:
    """Returns the only result or the best one, or None if they cannot be compared."""
    if len(results) == 1:
        return results[0]
    return min(results, key=_cost) if are_comparable(results) else None


def _cost(result: StageResult | None) -> float:
    """Returns the objective, with the sign at which lower is better."""
    assert result is not None
    assert result.objective is not None
    return result.objective * (1 if result.direction == "min" else -1)


def read_workflow(folder: Path) -> WorkflowRecord:
    return read_record(folder / WORKFLOW_FILE, WorkflowRecord, "workflow")


def write_workflow(folder: Path, record: WorkflowRecord) -> None:
    write_text(folder / WORKFLOW_FILE, record.model_dump_json(indent=2) + "\n")


def read_stage(file: Path) -> StageRecord:
    return read_record(file, StageRecord, "stage")


def stored_workflows(runs: Path = RUNS) -> list[tuple[Path, WorkflowRecord]]:
    """Returns the project's readable workflows, the newest first."""
    found = []
    for file in runs.glob(f"*/{WORKFLOW_FILE}"):
        with suppress(UserError):
            found.append((file.parent, read_workflow(file.parent)))
    return sorted(found, key=lambda item: -item[1].started_at)


def shared_stages(removed: Collection[Path]) -> dict[Path, Path]:
    """Returns each stage's folder in the removed workflows that another uses, with that other."""
    shared = {}
    for runs in {path.parent for path in removed if (path / WORKFLOW_FILE).is_file()}:
        for user, record in stored_workflows(runs):
            for stage in record.stages if user not in removed else ():
                for path in [stage.folder, stage.result and stage.result.path, *stage.made_from]:
                    # The parts are runs/, the workflow, the stage, and what lies within that.
                    place = runs.joinpath(*Path(path or "").parts[1:3])
                    if place.parent in removed and place.exists():
                        shared[place] = user
    return shared


def keep_only(folder: Path, kept: Collection[Path]) -> None:
    """Drops the stages from a workflow's record whose folders are not among those kept."""
    record = read_workflow(folder)
    names = {f"{RUNS}/{folder.name}/{path.name}" for path in kept}
    record.stages = [stage for stage in record.stages if stage.folder in names]
    labels = {stage.label for stage in record.stages}
    for stage in record.stages:
        stage.after = [label for label in stage.after if label in labels]
    record.model = record.objective = None
    write_workflow(folder, record)


def attempts(key: str) -> list[StageRecord]:
    """Returns the attempts with this key in all of the project's workflows, the newest first."""
    found = _read_stages(RUNS.glob(f"*/{STAGE_RECORDS}/*.{key}.json"))
    return sorted(found, key=lambda record: -record.started_at)


def attempts_in(folder: Path) -> list[StageRecord]:
    return list(_read_stages(folder.glob(f"{STAGE_RECORDS}/*.json")))


def _read_stages(files: Iterator[Path]) -> Iterator[StageRecord]:
    for file in files:
        with suppress(UserError):  # A damaged record only means that its stage runs again.
            record = read_stage(file)
            # In a workflow that was moved or copied, the record's paths lead elsewhere.
            if record.file.resolve() == file.resolve():
                yield record
