"""What was decided for each column, as the schema stores it and as the user sees it."""

import math
import re
import shlex
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from hydra.core.override_parser.types import Quote, QuotedString
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from pipeline.core.plugin.data import Schema

MISSING_MARKS = (
    *("", "?", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaT", r"\N"),
    *("NaN", "nan", "NULL", "null", "None"),
)
READING = {"name", "kind", "unit", "lenient", "date_format", "any_time", "float64", "low"}
"""The fields of a Column that reading its cells depends on."""
ONE_HOT_LIMIT = 64
OUTLIER_RANGES = 10
"""A value is an outlier if it lies this many times the training range outside that range."""
# The names that Hydra takes as a key on the command line.
PLAIN_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
MOST_NAMES = 40
MOST_HINTS = 10


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Notation(Stored):
    """How a file writes its cells."""

    missing: tuple[str, ...]
    decimal: Literal["point", "comma", "unclear"] | None = None
    """With None, no number showed it, so 1.234 is read with a point and 1,234 is refused."""
    thousands: bool | None = None
    """Whether its numbers showed thousands separators. It is None if that is unknown."""
    dates: str | None = None
    """The date format that the user gave. It is tried before a column's own."""
    delimiter: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    names: tuple[str, ...] = ()
    """The columns of a file that has no header."""
    targets: tuple[str, ...] = ()
    """Those of `names` that a file to predict on may lack."""
    version: int = 1
    """Version 1 took a second header and a row of totals for data, and 10³ for 103. It kept an ID
    with gaps, and a row counter whose first rows were skipped."""


class Column(Stored):
    name: str
    kind: Literal["number", "category", "date", "text"]

    values: tuple[str, ...] = ()
    """Categories, with codes from 1 and "" for missing. Code 0 is for unseen and rare ones."""
    spellings: tuple[str, ...] = ()
    """The training file's categories that are not in Unicode's NFC, which ONNX cannot compute."""

    unit: str = ""
    """Text that follows each number, such as kg."""
    lenient: bool = False
    """Whether a cell that is not a number or a date counts as missing, rather than a fault."""
    date_format: str | None = None
    any_time: bool = False
    """Whether a time in any form may follow the date. Otherwise the format includes the time."""
    mean: float = 0.0
    scale: float = 1.0
    low: float | None = None
    high: float | None = None
    """The training range, without outliers. An outlier is read as the nearer end."""
    float64: bool = False
    """Unless this is set, numbers are rounded to float32, in training as in an export."""
    knots: tuple[float, ...] = ()
    scores: tuple[float, ...] = ()
    """With quantile scaling, the input is interpolated between the scores of the knots."""
    has_gaps: bool = False
    """Adds an input that is 1 where the value is missing."""
    periods: tuple[float, ...] = ()
    """A date is a number of days, and each period adds the sine and cosine of its phase."""

    @property
    def is_scaled(self) -> bool:
        return self.kind in ("number", "date")

    def limits(self, ranges: float) -> tuple[float, float]:
        """Returns the training range, widened at each end by this many times its length."""
        if self.low is None or self.high is None:  # Format 1 stored no range.
            return -math.inf, math.inf
        margin = ranges * (self.high - self.low)
        return self.low - margin, self.high + margin

    def clip_outliers(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Replaces each outlier by the nearer end of the training range."""
        least, most = self.limits(OUTLIER_RANGES)
        is_outlier = (values < least) | (values > most)
        return np.where(is_outlier, values.clip(*self.limits(0)), values)

    @property
    def embedded(self) -> bool:
        return len(self.values) > ONE_HOT_LIMIT

    @property
    def width(self) -> int:
        if self.kind == "text":
            return 0
        if self.kind == "category":
            return 1 if self.embedded else len(self.values)
        return 1 + self.has_gaps + 2 * len(self.periods)

    def codes(self, missing: Iterable[str]) -> dict[str, int]:
        """Returns the code of each spelling of each category, for Python and ONNX alike."""
        exact = {value: code for code, value in enumerate(self.values, start=1)}
        aliases = {alias: code for value, code in exact.items() for alias in _aliases(value)}
        aliases |= {s: exact.get(unicodedata.normalize("NFC", s), 0) for s in self.spellings}
        return aliases | exact | dict.fromkeys(missing, exact.get("", 0))


class Preprocessing(Stored):
    columns: tuple[Column, ...]
    """They stand in the file's order."""
    notation: Notation
    target_unit: str = ""
    wild_targets: tuple[Column, ...] = ()
    """The targets that had outliers in training, with the range of their other values."""

    @classmethod
    def of(cls, schema: Schema) -> "Preprocessing":
        return cls.model_validate(schema.preprocessing)

    @property
    def encoded(self) -> list[Column]:
        return [column for column in self.columns if column.kind != "text"]

    @property
    def texts(self) -> list[Column]:
        """The columns that go to the model's tokenizer."""
        return [column for column in self.columns if column.kind == "text"]

    @property
    def input_order(self) -> list[Column]:
        return sorted(self.encoded, key=lambda column: column.embedded)


def _aliases(value: str) -> list[str]:
    """Returns the spellings that pandas, a spreadsheet or macOS may give to a category."""
    if value in ("true", "false"):
        return [str(int(value == "true"))]
    if whole := re.fullmatch(r"(-?)0*([0-9]+)", value):
        return [whole[1] + whole[2]]
    if decimal := re.fullmatch(r"(-?[0-9]+\.[0-9]*[1-9])0+", value):
        return [decimal[1]]
    if re.fullmatch(r"-?[0-9]{1,7}\.[0-9]{1,9}", value):  # MLflow widens a float32.
        return [repr(float(np.float32(value)))]
    if clock := re.fullmatch(r"(?:(\d{4}-\d\d-\d\d)[ T])?(\d\d:\d\d:\d\d)(?:\.0+)?", value):
        days = [f"{clock[1]} ", f"{clock[1]}T"] if clock[1] else [""]
        fractions = ["", *(f".{'0' * digits}" for digits in (3, 6, 9))]
        midnight = [clock[1]] if clock[1] and clock[2] == "00:00:00" else []
        return [*(f"{day}{clock[2]}{end}" for day in days for end in fractions), *midnight]
    return [] if value.isascii() else [unicodedata.normalize("NFD", value)]


def kind_override(name: str, kind: str) -> str:
    """Returns the override that sets a column's kind, as it is typed in a shell."""
    if PLAIN_KEY.fullmatch(name):
        return f"+data.columns.{name}={kind}"
    return list_override(f"+data.columns.{kind}", name)


def key_override(key: str, name: str) -> str:
    return shlex.quote(f"{key}={name if PLAIN_KEY.fullmatch(name) else _quoted(name)}")


def list_override(key: str, item: str) -> str:
    return shlex.quote(f"{key}=[{_quoted(item)}]")


def _quoted(text: str) -> str:
    """Quotes the text so that Hydra does not interpret it."""
    return QuotedString(text.replace("${", r"\${"), Quote.double).with_quotes()


@dataclass
class ColumnNotes:
    ignored: dict[str, str] = field(default_factory=dict)
    """Why each column was left out."""
    mostly_numbers: dict[str, str] = field(default_factory=dict)
    """Columns that were not read as numbers, each with a cell that is not a number."""

    def lines(self, schema: Schema, targets: Sequence[str]) -> list[str]:
        columns = Preprocessing.of(schema).columns
        groups = {"target": [*targets[:-1], f"{targets[-1]} ({_task(schema)})"]}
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
        hints = _lookalikes(targets[0], map(str, schema.labels))
        hints += [
            f"{name!r} is mostly numbers, but also holds {cell[:60]!r}. To count such cells as "
            f"missing, set {kind_override(name, 'number')}"
            for name, cell in self.mostly_numbers.items()
        ]
        hints += [line for column in columns for line in _lookalikes(column.name, column.values)]
        return lines + hints[:MOST_HINTS]


def _lookalikes(name: str, values: Iterable[str]) -> list[str]:
    """Returns a hint if two values differ only in case or punctuation, and so may be one value."""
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
