"""Filters and sorts the rows of a project's runs."""

import json
import operator
import re
import time
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import UserError, suggest
from pipeline.history.rows import Row, read_row
from pipeline.record.folder import RESULT_FILE, RunFolder
from pipeline.record.locate import RUNS, all_folders

_CONDITION = re.compile(r"\s*([^=<>!]+?)\s*(!=|<=|>=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def list_runs(
    root: Path | str = RUNS,
    where: Sequence[str] = (),
    sort: str | None = None,
    trials: bool = False,
    reverse: bool = False,
) -> list[Row]:
    """The newest comes first. With `trials`, or when `root` is a group, rows are single runs."""
    root = Path(root).expanduser()
    conditions = [Condition.parse(text) for text in ([where] if isinstance(where, str) else where)]
    trials = trials or RunFolder(root).record_file is not None
    paths = all_folders(root, members=trials)
    now = time.time()
    rows = [read_row(path, now) for path in paths if not trials or (path / RESULT_FILE).is_file()]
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


def column_name(key: str) -> str:
    """The row's key for what a user may also type as in config.yaml."""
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
    """As an override would give it. A tuple holds the values of a sweep."""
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
        if not (match := _CONDITION.fullmatch(text)):
            raise UserError(
                f"'{text}' is not a filter. Write KEY=VALUE, or use !=, <, <=, > or >= in "
                "quotes, as in 'optimizer.lr<0.01'."
            )
        key, sign, value = column_name(match[1]), match[2], match[3]
        if key == "age" and (unit := SECONDS.get(value[-1:])) and (count := _number(value[:-1])):
            value = str(count * unit)
        return cls(key, sign, value)

    def holds(self, row: Row) -> bool:
        """A list, or the values of a sweep, match if any item does."""
        cell = row.get(self.key)
        items = [cell, *cell] if isinstance(cell, list | tuple) else [cell]
        if self.sign in _ORDERS:
            return any(map(self._is_in_order, items))
        if self.key == "status":
            items.append(row["failure_kind"])
        choices = [self.value, *map(str.strip, _COMMA_OUTSIDE_BRACKETS.split(self.value))]
        return any(_equals(item, text) for item in items for text in choices) != (self.sign == "!=")

    def _is_in_order(self, item: object) -> bool:
        limit = _number(self.value)
        if isinstance(item, int | float) and limit is None:
            raise UserError(f"{self.key} is a number, and '{self.value}' is not.")
        if limit is not None and (number := _number(item)) is not None:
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
    """Numbers come before text. Each objective's runs stay together, with the best first."""
    value = row.get(key)
    if key == "objective":
        return 0, row["objective_name"], row[key] * (-1 if row["direction"] == "max" else 1)
    return (0, "", value) if isinstance(value, int | float) else (1, as_text(value).lower(), 0)
