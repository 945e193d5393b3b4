"""The config keys of `data=table`.

They stand apart from the spec, which imports the code that reads them.
"""

import codecs
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveFloat, field_validator

from pipeline.components.data.folds import CrossValidated
from pipeline.core.errors import suggest
from pipeline.core.plugin.spec import InputPath

KINDS = ("number", "category", "date", "text", "ignore")


class TableOptions(CrossValidated):
    form: ClassVar[str] = "table"

    path: InputPath
    """A file, or a folder or a glob of parts. Text may be compressed: .gz, .bz2, .zst or .zip."""
    target: str | list[str]
    """The column to predict. Several, as [a,b], hold amounts or the labels of a multilabel task."""
    group: str | None = None
    """A column, such as a customer's ID, whose rows stay in one split. It is not a feature."""
    time: str | None = None
    """A column of dates or numbers. The latest rows are the validation and test splits."""
    exclude: list[str] = Field(default_factory=list)
    """Columns to leave out."""
    weight: str | None = None
    """A column of row weights, which count in the loss and the metrics."""
    class_weights: Literal["balanced"] | list[PositiveFloat] | None = None
    """`balanced`, or a weight for each label in sorted order. They count in training only."""
    numeric: Literal["standard", "quantile"] = "standard"
    """Scale numbers by mean and deviation, or map their ranks to a normal distribution."""
    columns: dict[str, str | list[str]] = Field(default_factory=dict)
    """NAME: KIND or KIND: [NAMES], where KIND is number, category, date, text or ignore."""
    missing: list[str] = Field(default_factory=list)
    """Further marks of a missing value, such as [unknown,-999]."""
    not_missing: list[str] = Field(default_factory=list)
    """Usual marks of a missing value that are real values here, such as [NA]."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark. Null: as the file's numbers show."""
    date_format: str | None = None
    """A strptime format such as %d/%m/%Y. Null: as the dates show. ISO 8601 always works."""
    delimiter: str | None = Field(None, min_length=1, max_length=1, pattern=r'^[^"\r\n]$')
    """Null: a comma, semicolon, tab, bar or run of spaces, as the file shows."""
    skip_rows: int | None = Field(None, ge=0)
    """Lines above the header. Null: find the header."""
    names: list[str] | None = Field(None, min_length=1)
    """The names of all columns, in order, for a file with no header."""
    sheet: str | None = None
    """A workbook's sheet. Null: the one that has the target."""
    encoding: str = "utf-8"
    """The encoding of a text file, such as cp1252 or utf-16."""
    stream: bool | None = None
    """Keep the rows on disk instead of in memory. Null: when the table is large."""
    shuffle_pool: int = Field(100_000, ge=1)
    """How many rows of a streamed table are shuffled together."""

    @field_validator("exclude", "missing", "not_missing", mode="before")
    @classmethod
    def _accept_one_item(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int | float) else value

    @field_validator("target")
    @classmethod
    def _check_targets(cls, target: str | list[str]) -> str | list[str]:
        if isinstance(target, list) and not 0 < len(target) == len(set(target)):
            raise ValueError("should name one column at least, and each of them once")
        return target

    @field_validator("columns")
    @classmethod
    def _check_kinds(cls, columns: dict[str, str | list[str]]) -> dict[str, str | list[str]]:
        for key, value in columns.items():
            kind = value if isinstance(value, str) else key
            if kind not in KINDS:
                raise ValueError(f"'{kind}' is not a kind of column. {suggest(kind, KINDS)}")
        return columns

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name
        except LookupError as error:
            raise ValueError(f"{error}. Usual ones are utf-8, cp1252 and utf-16") from error

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else self.target

    def chosen_kinds(self) -> dict[str, str]:
        """The kind that the user set for each column, in either form."""
        kinds: dict[str, str] = {}
        for key, value in self.columns.items():
            kinds |= {key: value} if isinstance(value, str) else dict.fromkeys(value, key)
        return kinds
