"""Tells the user what was decided for each column."""

import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pipeline.data.table.columns import PLAIN_KEY, Column, Preprocessing, kind_override
from pipeline.plugin.schema import Schema

MOST_NAMES = 40
MOST_DOUBTS = 10
UNSEEN = "with a category that training did not have"
UNSEEN_OR_RARE = "with a category that was unseen or rare in training"
NEW_GAP = "with a gap, where training had none"
FAR = "with a value far outside the training range"
WILD = "with a value so far outside the training range that it is read as the range's end"


class Unusual(Counter[tuple[str, str]]):
    """How many rows are unlike those of training, by column and by what is unusual."""

    def lines(self) -> list[str]:
        return [
            f"column '{name}': {count:,} row{'s' * (count != 1)} {what}."
            for (name, what), count in self.most_common()
            if count
        ]


@dataclass
class Notes:
    ignored: dict[str, str] = field(default_factory=dict)
    """Why each column was left out."""
    mostly_numbers: dict[str, str] = field(default_factory=dict)
    """Columns that were not read as numbers, each with a cell that stood in the way."""

    def lines(self, schema: Schema, targets: Sequence[str]) -> list[str]:
        columns = Preprocessing.of(schema).columns
        groups: dict[str, list[str]] = {
            "target": [*targets[:-1], f"{targets[-1]} ({_task(schema)})"]
        }
        for column in columns:
            details = ", ".join(_details(column))
            entry = f"{column.name} ({details})" if details else column.name
            groups.setdefault(column.kind, []).append(entry)
        groups["ignore"] = [f"{name} ({reason})" for name, reason in self.ignored.items()]
        plain = all(PLAIN_KEY.fullmatch(column.name) for column in columns)
        override = kind_override("NAME" if plain else "THE NAME", "KIND")
        lines = [f"Columns by kind (change one with {override}):"]
        for kind in ("target", "number", "category", "date", "text", "ignore"):
            lines += _wrap(kind, groups.get(kind, []))
        doubts = _lookalikes(targets[0], map(str, schema.labels))
        doubts += [
            f"{name!r} is mostly numbers, but also holds {cell[:60]!r}. To count such cells as "
            f"missing, set {kind_override(name, 'number')}"
            for name, cell in self.mostly_numbers.items()
        ]
        doubts += [line for column in columns for line in _lookalikes(column.name, column.values)]
        return lines + doubts[:MOST_DOUBTS]


def _lookalikes(name: str, values: Iterable[str]) -> list[str]:
    """Values that differ in case or punctuation alone are often, but not always, one value."""
    seen: dict[str, str] = {}
    for value in values:
        plain = " ".join(unicodedata.normalize("NFKC", value).casefold().split())
        first = seen.setdefault(re.sub(r"['\u2019]|(?<=.)\.$", "", plain), value)
        if first != value:
            return [f"{name!r} holds both {first!r} and {value!r}, which count as different."]
    return []


def _task(schema: Schema) -> str:
    if not schema.labels:
        return str(schema.task)
    labels = ", ".join(map(str, schema.labels))
    return f"classes {labels}" if len(labels) <= 40 else f"{len(schema.labels):,} classes"


def _details(column: Column) -> Iterable[str]:
    if column.kind == "category":
        yield f"{len(column.values):,}{', embedded' * column.embedded}"
    yield from filter(None, (column.unit, column.date_format, "float64" * column.float64))
    if column.has_gaps:
        yield "gaps"


def _wrap(kind: str, entries: list[str]) -> list[str]:
    if len(entries) > MOST_NAMES:
        entries = [*entries[:MOST_NAMES], f"and {len(entries) - MOST_NAMES:,} more"]
    # Lines break between columns, and not at the spaces inside their names.
    text = ", ".join(entry.replace(" ", "\0") for entry in entries)
    lines = textwrap.wrap(text, 70, break_long_words=False, break_on_hyphens=False)
    heads = [kind] + [""] * len(lines)
    return [f"  {h:<9} {line}".replace("\0", " ") for h, line in zip(heads, lines, strict=False)]
