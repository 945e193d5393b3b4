"""Finds what a RUN argument means: a folder, a name, an MLflow run ID, `latest` or a model."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path

from pipeline.core.errors import UserError
from pipeline.store.folder import COMPARISON_FILE as COMPARISON_FILE
from pipeline.store.folder import NOTES_FILE, RESULT_FILE, STAGE_RECORDS, WORKFLOW_FILE, RunFolder
from pipeline.store.folder import SWEEP_FILE as SWEEP_FILE
from pipeline.store.inventory import RECORD_FILES
from pipeline.store.result import State, read_record

RUNS = Path("runs")
REGISTRY = "models:/"
_STAGES = ("tuning", "seeds")
RUN_ID = re.compile(r"[0-9a-f]{32}")


def all_folders(root: Path, members: bool = True) -> Iterator[Path]:
    """Yields every run, sweep and comparison at or below `root`, each before its members."""
    try:
        names = sorted(os.listdir(root))  # noqa: PTH208 (A Path for each name is slow.)
    except OSError:
        return
    if any(record in names for record in RECORD_FILES):
        yield root
        if RESULT_FILE in names or not members:
            return
    if WORKFLOW_FILE in names:  # A stage's function may write a result.json of its own.
        names = [stage.name for stage in trained_stages(root)]
    for name in names:
        # MLflow keeps its copies of the records in artifacts/RUN_ID/artifacts.
        is_copy = name == "artifacts" and (root.name == RUNS.name or RUN_ID.fullmatch(root.name))
        if not (name.startswith(".") or is_copy):
            yield from all_folders(root / name, members)


def trained_stages(workflow: Path) -> list[Path]:
    """Returns the folders of the runs, sweeps and comparisons that a workflow started."""
    names = set()
    for file in workflow.glob(f"{STAGE_RECORDS}/*.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if json.loads(file.read_bytes())["kind"] in ("train", "compare"):
                names.add(file.stem.rpartition(".")[0])
    return [workflow / name for name in sorted(names)]


def run_folders(root: Path) -> Iterator[RunFolder]:
    """Yields every run at or below `root`, trials included."""
    return (RunFolder(path) for path in all_folders(root) if (path / RESULT_FILE).is_file())


def members_of(path: Path) -> list[Path]:
    """Returns the folder, then the sweeps and trials that it started, but no run added by hand."""
    if (path / COMPARISON_FILE).is_file():
        stages = [file.parent for file in sorted(path.glob(f"*/{SWEEP_FILE}"))]
        inner = [stage for stage in stages if stage.name in _STAGES]
    elif (path / SWEEP_FILE).is_file():
        inner = [path / trial["folder"] for trial in getattr(peek_state(path), "trials", ())]
    elif (path / WORKFLOW_FILE).is_file():
        inner = trained_stages(path)
    else:
        return [path]
    real = path.resolve()
    # A link, or a name with `..` in it, may lead out of the group.
    inside = [place for place in inner if place.is_dir() and real in place.resolve().parents]
    return [path, *(member for place in inside for member in members_of(place))]


def is_registered(name: str | Path) -> bool:
    """Returns whether the name means a version in MLflow's model registry."""
    return str(name).startswith(REGISTRY)


def refuse_registered(name: str | Path, advice: str) -> None:
    if is_registered(name):
        raise UserError(f"{name} is a registered version, which never changes. {advice}")


def find_folder(name: str | Path, *, ended: bool = False) -> Path:
    """Finds a run, a sweep or a comparison. With `ended`, `latest` skips those still running."""
    if is_registered(name):
        from pipeline.store.tracking.registry import find_registered_run

        return find_registered_run(str(name))[0].path
    path = Path(name).expanduser()
    for candidate in (path, RUNS / path):
        if RunFolder(candidate).record_file:
            return candidate
    if str(name) == "latest":
        return find_latest(ended=ended)
    if RUN_ID.fullmatch(str(name)):
        for child in all_folders(RUNS):
            if peek_state(child).run_id == str(name):
                return child
        raise UserError(f"No folder under runs/ has the MLflow run ID {name}. Give its folder.")
    return _find_by_name(str(name))


def find_latest(*, ended: bool = False, with_workflows: bool = True) -> Path:
    states = {
        child: peek_state(child)
        for child in all_folders(RUNS, members=False)
        if with_workflows or not (child / WORKFLOW_FILE).is_file()
    }
    found = [child for child in states if not (ended and states[child].status == "running")]
    if not found:
        raise UserError("There is no run under runs/ yet. Start one with `pipeline train`.")
    return max(found, key=lambda child: states[child].started_at)


def find_resumable(name: str | Path) -> Path:
    refuse_registered(
        name, f"Train on from it with model.init_from={name}, or resume its run's own folder."
    )
    path = find_folder(name)
    if (path / WORKFLOW_FILE).is_file():
        record = dict(RunFolder(path).read_state())
        command = shlex.join(["pipeline", "workflow", record["name"], *record["overrides"]])
        raise UserError(f"{RunFolder(path)} is a workflow. Its own command goes on: {command}")
    return path


def name_of(path: Path) -> str | None:
    """Returns the run's name in MLflow, or None if that is only the name of its folder."""
    name = None
    with suppress(UserError, OSError, ValueError, LookupError, TypeError):
        try:
            name = json.loads((path / NOTES_FILE).read_bytes())["run_name"]
        except FileNotFoundError:
            name = RunFolder(path).read_settings()["tracking"]["run_name"]
    return str(name) if name and name != path.name else None


def _find_by_name(name: str) -> Path:
    names = {path: name_of(path) for path in all_folders(RUNS)}
    matches = [path for path in names if names[path] == name]
    if len(matches) == 1:
        return matches[0]
    if matches:
        lines = [f"{len(matches)} runs are named '{name}'. Give one's folder:"]
        for path in matches:
            state = peek_state(path)
            started = datetime.fromtimestamp(state.started_at)
            lines.append(f"  {RunFolder(path)}  {started:%Y-%m-%d %H:%M}  {state.status}")
        raise UserError("\n".join(lines))
    near = get_close_matches(name, {known for known in names.values() if known}, n=1)
    advice = f"Did you mean '{near[0]}'?" if near else "`pipeline runs` lists them."
    raise UserError(
        f"'{name}' is not a run. Give a run's folder, its name, its MLflow run ID or `latest`. "
        + advice
    )


def find_run(name: str | Path, *, ended: bool = False) -> RunFolder:
    """Finds a single run. A sweep stands for its winner, and a workflow for its last model."""
    path = find_folder(name, ended=ended)
    if (path / WORKFLOW_FILE).is_file():
        model = getattr(RunFolder(path).read_state(), "model", None)
        if not model:
            raise UserError(
                f"The workflow {path} has no single last model. Name one of its stages' folders."
            )
        path = path.parent / Path(model).relative_to(RUNS)
    if (path / SWEEP_FILE).is_file():
        winner = getattr(RunFolder(path).read_state(), "winner", None)
        if not winner:
            raise UserError(f"The sweep {path} has no winner yet. Name one of its trials.")
        path = path / winner
    folder = RunFolder(path)
    folder.read_result()
    return folder


def peek_state(path: Path) -> State:
    """Reads the record. A damaged one counts as a failure that began when it was last written."""
    # This runs for every folder of a project, and making a RunFolder takes as long as the reading.
    file = next(filter(Path.is_file, map(path.joinpath, RECORD_FILES)), None)
    try:
        return read_record(file or path / RESULT_FILE, State, "run folder")
    except UserError:
        return State(status="failed", started_at=(file or path).stat().st_mtime)
