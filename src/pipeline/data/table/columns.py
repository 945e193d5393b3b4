"""What was decided for each column, as `Schema.preprocessing` stores it."""

import math
import re
import shlex
import unicodedata
from collections.abc import Iterable
from typing import Literal

import numpy as np
from hydra.core.override_parser.types import Quote, QuotedString
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from pipeline.plugin.schema import Schema

MISSING_MARKS = (
    *("", "?", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaT", r"\N"),
    *("NaN", "nan", "NULL", "null", "None"),
)
ONE_HOT_LIMIT = 64
WILD_RANGES = 10
"""A value is wild if it lies this many times the training range outside that range."""
# The names that Hydra takes as a key on the command line.
PLAIN_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Notation(Stored):
    """How a file writes its cells."""

    missing: tuple[str, ...]
    decimal: Literal["point", "comma", "unclear"] | None = None
    """None: no number shows it, so 1.234 is read with a point and 1,234 is refused."""
    thousands: bool | None = None
    """Whether its numbers showed thousands separators. None: nothing was found out."""
    dates: str | None = None
    """The date format that the user gave. It is tried before a column's own."""
    delimiter: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    names: tuple[str, ...] = ()
    """The columns of a file that has no header."""
    targets: tuple[str, ...] = ()
    """Those of `names` that a file to predict on may lack."""


class Column(Stored):
    name: str
    kind: Literal["number", "category", "date", "text"]

    values: tuple[str, ...] = ()
    """Categories, with codes from 1 and "" for missing. Code 0 is for unseen and rare ones."""

    unit: str = ""
    """Text that follows each number, such as kg."""
    lenient: bool = False
    """Whether a cell that is not a number or a date counts as missing, rather than a fault."""
    date_format: str | None = None
    mean: float = 0.0
    scale: float = 1.0
    low: float | None = None
    high: float | None = None
    """The training range, without wild values. A wild value is read as the nearer end."""
    float64: bool = False
    """Other numbers are rounded to float32, in training as in an export."""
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
        """The training range, widened at each end by this many times its length."""
        if self.low is None or self.high is None:  # Format 1 stored no range.
            return -math.inf, math.inf
        margin = ranges * (self.high - self.low)
        return self.low - margin, self.high + margin

    def tame(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """With each wild value replaced by the nearer end of the training range."""
        least, most = self.limits(WILD_RANGES)
        is_wild = (values < least) | (values > most)
        return np.where(is_wild, values.clip(*self.limits(0)), values) if is_wild.any() else values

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
        """The code of each spelling of each category. Python and ONNX both look it up here."""
        exact = {value: code for code, value in enumerate(self.values, start=1)}
        aliases = {alias: code for value, code in exact.items() for alias in _aliases(value)}
        return aliases | exact | dict.fromkeys(missing, exact.get("", 0))


class Preprocessing(Stored):
    columns: tuple[Column, ...]
    """In the file's order."""
    notation: Notation
    target_unit: str = ""
    wild_targets: tuple[Column, ...] = ()
    """The targets that had wild values in training, with the range of their other values."""

    @classmethod
    def of(cls, schema: Schema) -> "Preprocessing":
        return cls.model_validate(schema.preprocessing)

    @property
    def encoded(self) -> list[Column]:
        return [column for column in self.columns if column.kind != "text"]

    @property
    def texts(self) -> list[Column]:
        """These go to the model's tokenizer."""
        return [column for column in self.columns if column.kind == "text"]

    @property
    def input_order(self) -> list[Column]:
        return sorted(self.encoded, key=lambda column: column.embedded)


def _aliases(value: str) -> list[str]:
    """What pandas, a spreadsheet or macOS may have turned a category into."""
    if value in ("true", "false"):
        return [value.title(), value.upper(), str(int(value == "true"))]
    if whole := re.fullmatch(r"(-?)0*([0-9]+)", value):
        return [whole[1] + whole[2], f"{whole[1]}{whole[2]}.0"]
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
    """The override that sets a column's kind, as it is typed in a shell."""
    if PLAIN_KEY.fullmatch(name):
        return f"+data.columns.{name}={kind}"
    return list_override(f"+data.columns.{kind}", name)


def key_override(key: str, name: str) -> str:
    return shlex.quote(f"{key}={name if PLAIN_KEY.fullmatch(name) else _quoted(name)}")


def list_override(key: str, item: str) -> str:
    return shlex.quote(f"{key}=[{_quoted(item)}]")


def _quoted(text: str) -> str:
    """So that Hydra takes it as text."""
    return QuotedString(text.replace("${", r"\${"), Quote.double).with_quotes()
