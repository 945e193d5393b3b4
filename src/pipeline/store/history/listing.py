"""Reads each run, sweep or comparison as one flat row, then filters, sorts and prints the rows.

The table is laid out by hand, because Rich takes a second for a thousand rows.
"""

import functools
import json
import operator
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from textwrap import TextWrapper
from typing import Any, NamedTuple

import yaml

from pipeline.core.config.stored import settings_of
from pipeline.core.console import format_value, short_path
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.config import LIST_KINDS, flatten, is_within
from pipeline.core.plugin.registry import KINDS
from pipeline.core.processes import Killed
from pipeline.store.folder import KILLED, RESULT_FILE, RunFolder
from pipeline.store.locate import RUNS, all_folders, name_of, peek_state, run_folders
from pipeline.store.sweep import stopped_early

Row = dict[str, Any]
FACTS = (
    *("name", "folder", "kind", "status", "failure_kind", "error", "started_at", "age"),
    *("objective", "objective_name", "direction", "steps", "training_seconds", "trials", "run_id"),
    "stopped_early",
)
"""The keys that every row has. Metrics have a slash in theirs, and the rest are settings."""
_KINDS = {"result": "run", "sweep": "sweep", "comparison": "comparison", "workflow": "workflow"}
_TOP_LEVEL_KEY = re.compile(rb"\n(?=\w)")
_CONDITION = re.compile(r"\s*([^=<>!]+?)\s*(!=|<=|>=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
MAX_VALUE_WIDTH = 40
MIN_SETTINGS_WIDTH = 36
SELDOM_OF_INTEREST = ("tracking.", "trainer.threads")


def list_runs(
    root: Path | str = RUNS,
    where: Sequence[str] = (),
    sort: str | None = None,
    trials: bool = False,
    reverse: bool = False,
) -> list[Row]:
    """Returns the rows, newest first. With `trials`, or in a group's folder, each is one run."""
    root = Path(root).expanduser()
    conditions = [Condition.parse(text) for text in ([where] if isinstance(where, str) else where)]
    now = time.time()
    rows = [_read_row(path, now) for path in _listed_folders(root, trials)]
    if not rows:
        return rows
    for condition in conditions:
        require_column(condition.key, rows)
    key = require_column(sort or "age", rows)
    rows = [row for row in rows if all(condition.holds(row) for condition in conditions)]
    rows.sort(key=lambda row: _sort_key(row, "age"))
    present = [row for row in rows if row.get(key) is not None]
    present.sort(key=lambda row: _sort_key(row, key), reverse=reverse)
    return present + [row for row in rows if row.get(key) is None]


def newest_runs(root: Path, trials: bool, count: int) -> tuple[list[Row], int]:
    """Returns the first rows of `list_runs`, and the number of all. It reads no other's config."""
    paths = _listed_folders(root, trials)
    if len(paths) > count:
        paths.sort(key=lambda path: -peek_state(path).started_at)
    rows, readable, now = [], 0, time.time()
    for path in paths:
        if readable < count:
            rows.append(_read_row(path, now))
            readable += rows[-1]["age"] is not None
    return sorted(rows, key=lambda row: _sort_key(row, "age")), len(paths)


def _listed_folders(root: Path, trials: bool) -> list[Path]:
    trials = trials or RunFolder(root).record_file is not None
    paths = all_folders(root, members=trials)
    return [path for path in paths if not trials or (path / RESULT_FILE).is_file()]


def _read_row(path: Path, now: float) -> Row:
    """Returns the folder's row, with the status `damaged` if the folder cannot be read."""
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


def _is_setting(key: str) -> bool:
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
    readers = {"sweep": _sweep, "comparison": _comparison, "workflow": _workflow}
    return row | readers[kind](folder, record)


def _workflow(folder: RunFolder, record: Row) -> Row:
    """Returns the metrics of its last model, and its overrides as settings."""
    results = (stage["result"] for stage in record["stages"] if stage["result"])
    scores: Row = next((each["scores"] for each in results if each["path"] == record["model"]), {})
    typed = (text.lstrip("+").partition("=") for text in record["overrides"])
    settings = {key.replace("/", "."): value for key, _, value in typed}
    return {"name": record["name"], **scores, **settings}


def _sweep(folder: RunFolder, record: Row) -> Row:
    """Returns the winner's metrics and the settings, with a tuple of values for each swept key."""
    swept: dict[str, list[Any]] = {}
    for trial in record.get("trials", []):
        for key, value in trial.get("settings", {}).items():
            values = swept.setdefault(key, [])
            if value not in values:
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
    """Returns the settings under the keys that overrides use. A tag has the key `tags.KEY`."""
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


def column_name(key: str) -> str:
    """Returns the row's key for a name that a user may have typed as config.yaml spells it."""
    key = {"tracking.run_name": "name"}.get(key, key.lstrip("+"))
    kind, _, rest = key.partition(".")
    if kind == "tracking" and rest.startswith("tags."):
        return rest
    return kind if rest == "name" and kind != "tags" else key


def require_column(key: str, rows: Sequence[Row]) -> str:
    key = column_name(key)
    if not any(key in row for row in rows):
        known = {name: None for row in rows for name in row}
        raise UserError(f"No run has a setting, tag or metric '{key}'. {suggest(key, known)}")
    return key


def as_text(value: object) -> str:
    """Returns the value as an override would spell it. A tuple holds the values of a sweep."""
    if isinstance(value, list | tuple):
        items = ",".join(map(as_text, value))
        return items if isinstance(value, tuple) else f"[{items}]"
    return value if isinstance(value, str) else json.dumps(value, default=str)


class Condition(NamedTuple):
    key: str
    sign: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        match = _CONDITION.fullmatch(text)
        if not match:
            raise UserError(
                f"'{text}' is not a filter. Write KEY=VALUE, or use !=, <, <=, > or >= in "
                "quotes, as in 'optimizer.lr<0.01'."
            )
        key, sign, value = column_name(match[1]), match[2], match[3]
        count, unit = _number(value[:-1]), SECONDS.get(value[-1:])
        if key == "age" and count and unit:
            value = str(count * unit)
        return cls(key, sign, value)

    def holds(self, row: Row) -> bool:
        """Returns whether the row passes. A list or a swept key passes if any item does."""
        cell = row.get(self.key)
        items = [cell, *cell] if isinstance(cell, list | tuple) else [cell]
        if self.sign in _ORDERS:
            return any(map(self._is_in_order, items))
        if self.key == "status":
            items.append(row["failure_kind"])
        choices = [self.value, *map(str.strip, _COMMA_OUTSIDE_BRACKETS.split(self.value))]
        return any(_equals(item, text) for item in items for text in choices) != (self.sign == "!=")

    def _is_in_order(self, item: object) -> bool:
        number, limit = _number(item), _number(self.value)
        if isinstance(item, int | float) and limit is None:
            raise UserError(f"{self.key} is a number, and '{self.value}' is not.")
        if limit is not None and number is not None:
            return _ORDERS[self.sign](number, limit)
        return isinstance(item, str) and _ORDERS[self.sign](item, self.value)


def _equals(item: object, wanted: str) -> bool:
    if isinstance(item, int | float) and item == _number(wanted):
        return True
    text, wanted = as_text(item).lower(), wanted.lower()
    if isinstance(item, list):
        return text == wanted.replace(" ", "")
    return text == wanted or (item is not None and fnmatchcase(text, wanted.replace("[", "[[]")))


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _sort_key(row: Row, key: str) -> tuple[int, str, float]:
    """Sorts numbers before text, and keeps each objective's runs together with the best first."""
    value = row.get(key)
    if key == "objective":
        return 0, row["objective_name"], row[key] * (-1 if row["direction"] == "max" else 1)
    return (0, "", value) if isinstance(value, int | float) else (1, as_text(value).lower(), 0)


def format_runs(rows: Sequence[Row], columns: Sequence[str], width: int | None) -> list[str]:
    """Returns the table's lines. A row shows its unusual settings, and the last line the usual."""
    differences, usual = _differing_settings(rows, without=columns)
    objectives = {row["objective_name"] for row in rows if row["objective"] is not None}
    table = {
        "run": [row["folder"].removeprefix(f"{RUNS}/") for row in rows],
        "name": [f"{_own_name(row)} {_kind(row)}".strip() for row in rows],
        "age": [_age(row["age"]) for row in rows],
        "status": [_status(row) for row in rows],
        next(iter(objectives)) if len(objectives) == 1 else "objective": [
            _objective(row, named=len(objectives) > 1) for row in rows
        ],
    }
    for key in columns:
        table.setdefault(key, [_cell(key, row.get(key)) for row in rows])
    table["settings"] = [" ".join(texts) for texts in differences]
    table = {name: cells for name, cells in table.items() if any(cells) or name in columns}
    lines = aligned([list(table), *zip(*table.values(), strict=True)])
    footer = ["", printable(f"Where not shown: {' '.join(usual)}")] if usual else []
    if not width:
        return lines + footer
    indent = lines[0].rfind("settings") if "settings" in table else width
    indent = indent if width - indent >= MIN_SETTINGS_WIDTH else 4
    return [*_wrapped(lines, width, indent), *_wrapped(footer, width, 2)]


def _wrapped(lines: Sequence[str], width: int, indent: int) -> list[str]:
    wrapper = TextWrapper(width, subsequent_indent=" " * indent, break_on_hyphens=False)
    return [wrapper.fill(line) for line in lines]


def _differing_settings(
    rows: Sequence[Row], without: Sequence[str] = ()
) -> tuple[list[list[str]], list[str]]:
    """Returns each row's KEY=VALUE texts that differ from the majority, and the majority's."""
    varying: dict[str, dict[int, str]] = {}
    for key in sorted({key for row in rows for key in row}.difference(without)):
        if _is_setting(key) and not key.startswith(SELDOM_OF_INTEREST):
            values = {index: row[key] for index, row in enumerate(rows) if key in row}
            first = next(iter(values.values()))
            in_some_only = key.startswith("tags.") and len(values) < len(rows)
            if in_some_only or isinstance(first, tuple) or any(v != first for v in values.values()):
                varying[key] = {index: _short(value) for index, value in values.items()}
    differences: list[list[str]] = [[] for _ in rows]
    usual = []
    # Components come first, and then what varies most.
    for key in sorted(varying, key=lambda key: (key not in KINDS, -len({*varying[key].values()}))):
        texts = varying[key]
        ((common, count),) = Counter(texts.values()).most_common(1)
        is_usual = count > max(1, len(rows) / 2) and not key.startswith("tags.")
        if is_usual:
            usual.append(f"{key}={common}")
        for index, text in texts.items():
            if not (is_usual and text == common):
                differences[index].append(f"{key}={text}")
    return differences, usual


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def printable(text: str) -> str:
    """Escapes line breaks and control codes, so that a user's text cannot act on the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def _short(value: object) -> str:
    if isinstance(value, tuple) and len(value) > 3 and all(type(v) in (int, float) for v in value):
        return f"{min(value):.3g}..{max(value):.3g}"
    text = as_text(value)
    return text if len(text) <= MAX_VALUE_WIDTH else f"…{text[1 - MAX_VALUE_WIDTH :]}"


def _cell(key: str, value: object) -> str:
    return _short(value) if _is_setting(key) and value is not None else format_value(value)


def _own_name(row: Row) -> str:
    """Returns the run's name, unless it only repeats the folder or a trial's settings."""
    is_default = row["name"] == Path(row["folder"]).name or "=" in row["name"]
    return "" if is_default else str(row["name"])


def _kind(row: Row) -> str:
    if row["kind"] == "run":
        return ""
    return f"(sweep of {row['trials']})" if row["trials"] else f"({row['kind']})"


def _status(row: Row) -> str:
    return str(row["status"] if row["failure_kind"] in (None, "error") else row["failure_kind"])


def _objective(row: Row, named: bool) -> str:
    value = format_value(row["objective"])
    return f"{value} {row['objective_name']}" if value and named else value


def _age(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit = next((unit for unit, length in SECONDS.items() if seconds >= length), "s")
    return f"{max(0, int(seconds // SECONDS[unit]))}{unit}"
