"""Lays rows out for the terminal. Rich would take a second over a thousand of them."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from textwrap import TextWrapper

from pipeline.console import format_value
from pipeline.history.rows import Row, is_setting
from pipeline.history.table import SECONDS, as_text
from pipeline.plugin.registry import KINDS
from pipeline.record.locate import RUNS

MAX_VALUE_WIDTH = 40
MIN_SETTINGS_WIDTH = 36
SELDOM_OF_INTEREST = ("tracking.", "trainer.threads")


def format_runs(rows: Sequence[Row], columns: Sequence[str], width: int | None) -> list[str]:
    """Each row shows the settings in which it differs from most, and the last line the rest."""
    differences, usual = differing_settings(rows, without=columns)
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


def differing_settings(
    rows: Sequence[Row], without: Sequence[str] = ()
) -> tuple[list[list[str]], list[str]]:
    """For each row, KEY=VALUE where it departs from the majority; and the majority's values."""
    varying: dict[str, dict[int, str]] = {}
    for key in sorted({key for row in rows for key in row}.difference(without)):
        if is_setting(key) and not key.startswith(SELDOM_OF_INTEREST):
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
        if is_usual := count > max(1, len(rows) / 2) and not key.startswith("tags."):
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
    """A line break or an escape code in a user's text must not act on the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def _short(value: object) -> str:
    if isinstance(value, tuple) and len(value) > 3 and all(type(v) in (int, float) for v in value):
        return f"{min(value):.3g}..{max(value):.3g}"
    text = as_text(value)
    return text if len(text) <= MAX_VALUE_WIDTH else f"…{text[1 - MAX_VALUE_WIDTH :]}"


def _cell(key: str, value: object) -> str:
    return _short(value) if is_setting(key) and value is not None else format_value(value)


def _own_name(row: Row) -> str:
    """A trial is named after its settings, which are shown already."""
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
