"""Finds what a RUN argument means: a folder, an MLflow run ID or `latest`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from pipeline.errors import UserError
from pipeline.record.folder import RESULT_FILE, RunFolder

RUNS = Path("runs")
SWEEP_FILE = "sweep.json"
COMPARISON_FILE = "comparison.json"
_MARKERS = (RESULT_FILE, SWEEP_FILE, COMPARISON_FILE)


def run_folders(root: Path) -> Iterator[RunFolder]:
    """Every run at or below `root`, trials included."""
    if (root / RESULT_FILE).is_file():
        yield RunFolder(root)
    elif root.is_dir() and root != RUNS / "artifacts":
        for child in sorted(root.iterdir()):
            yield from run_folders(child)


def find_folder(name: str | Path, *, ended: bool = False) -> Path:
    """A run, a sweep or a comparison. With `ended`, `latest` passes over those still running."""
    path = Path(name).expanduser()
    for candidate in (path, RUNS / path):
        if _is_ours(candidate):
            return candidate
    if str(name) == "latest":
        found = [child for child in RUNS.glob("*") if _is_ours(child)]
        found = [child for child in found if not (ended and _is_running(child))]
        if not found:
            raise UserError("There is no run under runs/ yet. Start one with `pipeline train`.")
        return max(found, key=_started_at)
    if re.fullmatch(r"[0-9a-f]{32}", str(name)):
        for folder in run_folders(RUNS):
            if str(name) in folder.result_file.read_text(encoding="utf-8"):
                return folder.path
        raise UserError(f"No folder under runs/ has the MLflow run ID {name}. Give its folder.")
    raise UserError(f"'{name}' is not a run. Give a run folder, an MLflow run ID or `latest`.")


def find_run(name: str | Path, *, ended: bool = False) -> RunFolder:
    """A single run. A sweep stands for its winner."""
    path = find_folder(name, ended=ended)
    if (path / SWEEP_FILE).is_file():
        winner = json.loads((path / SWEEP_FILE).read_bytes()).get("winner")
        if not winner:
            raise UserError(f"The sweep {path} has no winner yet. Name one of its trials.")
        path = path / winner
    folder = RunFolder(path)
    folder.read_result()
    return folder


def _is_ours(path: Path) -> bool:
    return any((path / marker).is_file() for marker in _MARKERS)


def _marker(path: Path) -> Path:
    return next(path / name for name in _MARKERS if (path / name).is_file())


def _is_running(path: Path) -> bool:
    try:
        return bool(json.loads(_marker(path).read_bytes())["status"] == "running")
    except (ValueError, KeyError, TypeError):
        return False


def _started_at(path: Path) -> float:
    marker = _marker(path)
    try:
        return float(json.loads(marker.read_bytes())["started_at"])
    except (ValueError, KeyError, TypeError):
        return marker.stat().st_mtime
