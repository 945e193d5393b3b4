"""Tells the user what was decided for each column."""

import textwrap
from collections.abc import Iterable

from pipeline.data.table.columns import Column, Preprocessing
from pipeline.plugin.schema import Schema

MOST_NAMES = 40


def describe(schema: Schema, target: str, ignored: dict[str, str]) -> list[str]:
    groups: dict[str, list[str]] = {"target": [f"{target} ({_task(schema)})"]}
    for column in Preprocessing.of(schema).columns:
        details = ", ".join(_details(column))
        entry = f"{column.name} ({details})" if details else column.name
        groups.setdefault(column.kind, []).append(entry)
    groups["ignore"] = [f"{name} ({reason})" for name, reason in ignored.items()]
    lines = ["Columns (change one with +data.columns.NAME=number, category, date or ignore):"]
    for kind in ("target", "number", "category", "date", "ignore"):
        lines += _wrap(kind, groups.get(kind, []))
    alike: dict[str, list[str]] = {}
    for label in map(str, schema.labels):
        alike.setdefault(label.casefold().rstrip("."), []).append(label)
    if twins := next((labels for labels in alike.values() if len(labels) > 1), None):
        lines.append(f"The labels {twins[0]!r} and {twins[1]!r} count as different classes.")
    return lines


def _task(schema: Schema) -> str:
    if schema.task == "regression":
        return "regression"
    if len(schema.labels) > 4:
        return f"{len(schema.labels):,} classes"
    return f"classes {', '.join(map(str, schema.labels))}"


def _details(column: Column) -> Iterable[str]:
    if column.kind == "category":
        yield f"{len(column.values):,}{' embedded' * column.embedded}"
    yield from filter(None, (column.unit, column.date_format))
    if column.has_gaps:
        yield "gaps"


def _wrap(kind: str, entries: list[str]) -> list[str]:
    if len(entries) > MOST_NAMES:
        entries = [*entries[:MOST_NAMES], f"and {len(entries) - MOST_NAMES:,} more"]
    # Lines break between columns, and not at the spaces inside their names.
    text = ", ".join(entry.replace(" ", "\0") for entry in entries)
    lines = textwrap.wrap(text, 88, break_long_words=False, break_on_hyphens=False)
    heads = [kind] + [""] * len(lines)
    return [f"  {h:<9} {line}".replace("\0", " ") for h, line in zip(heads, lines, strict=False)]
