"""A run, a sweep or a comparison as one flat row."""

import functools
import re
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from pipeline.config.stored import settings_of
from pipeline.console import short_path
from pipeline.errors import UserError
from pipeline.plugin.config import LIST_KINDS, flatten, is_within
from pipeline.processes import Killed
from pipeline.record.folder import KILLED, RunFolder
from pipeline.record.locate import name_of, run_folders
from pipeline.record.sweep import stopped_early

Row = dict[str, Any]
FACTS = (
    *("name", "folder", "kind", "status", "failure_kind", "error", "started_at", "age"),
    *("objective", "objective_name", "direction", "steps", "training_seconds", "trials", "run_id"),
    "stopped_early",
)
"""The keys that every row has. Metrics have a slash in theirs, and the rest are settings."""
_KINDS = {"result": "run", "sweep": "sweep", "comparison": "comparison"}
_TOP_LEVEL_KEY = re.compile(rb"\n(?=\w)")


def read_row(path: Path, now: float) -> Row:
    """A folder that cannot be read has the status `damaged`."""
    folder = RunFolder(path)
    row: Row = dict.fromkeys(FACTS) | {
        "name": name_of(path) or path.name,
        "folder": short_path(folder.path),
        "kind": _KINDS[(folder.record_file or folder.result_file).stem],
    }
    try:
        return row | _read(folder, row["kind"], now)
    except (UserError, OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        return row | {"status": "damaged", "error": " ".join(str(error).split())}


def is_setting(key: str) -> bool:
    return key not in FACTS and "/" not in key


def _read(folder: RunFolder, kind: str, now: float) -> Row:
    state = folder.read_state()
    if state.status == "running" and not folder.is_live():
        state = folder.read_state()  # It may have ended in between.
        if state.status == "running":
            state.fail(Killed(KILLED))
    record = dict(state)
    row = {key: record[key] for key in FACTS[3:] if key in record} | {
        "started_at": datetime.fromtimestamp(state.started_at).isoformat(timespec="seconds"),
        "age": now - state.started_at,
    }
    if kind == "run":
        row["stopped_early"] = stopped_early(state.status, record["stopped"])
        return row | metrics(record) | settings(folder)
    return row | (_sweep if kind == "sweep" else _comparison)(folder, record)


def _sweep(folder: RunFolder, record: Row) -> Row:
    """The winner's metrics and settings, with a tuple of values for each key that is swept."""
    swept: dict[str, list[Any]] = {}
    for trial in record.get("trials", []):
        for key, value in trial.get("settings", {}).items():
            if value not in (values := swept.setdefault(key, [])):
                values.append(value)
    winner = RunFolder(folder.path / record["winner"]) if record.get("winner") else None
    scores = metrics(dict(winner.read_state())) if winner and winner.holds_run() else {}
    return {"trials": len(record.get("trials", []))} | scores | _shared(folder, swept)


def _comparison(folder: RunFolder, record: Row) -> Row:
    swept = {"optimizer": record["request"]["optimizers"], "seed": []}
    experiments = [experiment["name"] for experiment in record.get("experiments", [])]
    if len(experiments) > 1:
        return {"optimizer": tuple(swept["optimizer"]), "experiment": tuple(experiments)}
    return _shared(folder, swept)


def _shared(group: RunFolder, swept: dict[str, list[Any]]) -> Row:
    member = next(run_folders(group.path), None)
    values = settings(member) if member else {}
    values = {k: v for k, v in values.items() if not any(is_within(k, key) for key in swept)}
    return values | {key: tuple(choices) for key, choices in swept.items() if choices}


def metrics(record: Row) -> Row:
    by_spec = record.get("metrics", {}).items()
    return {f"{spec}/{name}": value for spec, scores in by_spec for name, value in scores.items()}


def settings(folder: RunFolder) -> Row:
    """Under the keys that overrides use: `optimizer`, `optimizer.lr`. A tag is `tags.KEY`."""
    values: Row = {}
    try:
        # Parsing is most of a listing's time, and most runs share most of their sections.
        for section in _TOP_LEVEL_KEY.split(folder.config_file.read_bytes()):
            values |= _section(section + b"\n")
    except (OSError, yaml.YAMLError, ValueError, AttributeError):
        return _flat(folder.read_settings())
    return values


@functools.lru_cache(maxsize=4096)
def _section(text: bytes) -> Row:
    return _flat(settings_of(yaml.load(text, yaml.CSafeLoader) or {}))


def _flat(nested: Row) -> Row:
    values = {kind: list(nested[kind]) for kind in LIST_KINDS if kind in nested}
    for key, value in flatten(nested).items():
        kind, *rest = key.split(".")
        if key.startswith("tracking.tags."):
            values[key.removeprefix("tracking.")] = value
        elif rest == ["name"]:
            values[kind] = value
        elif not (
            key in (*FACTS, *LIST_KINDS, "tracking.tags", "tracking.run_name")
            or (kind in LIST_KINDS and rest[1:] == ["name"])
        ):
            values[key] = value
    return values
