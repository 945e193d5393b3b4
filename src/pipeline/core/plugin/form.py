"""The contract of an input form: what a raw row is, and how it reaches the model and an export."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    import onnx
    from numpy.typing import NDArray

    from pipeline.core.plugin.data import DataSpec, Schema


@dataclass(frozen=True)
class Chunk:
    """Some of the rows to predict on."""

    rows: Any
    """An Arrow table or a numpy array, as `Data.sample` is."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Columns to copy to the output, in front of the predictions."""
    lengths: NDArray[Any] | None = None
    """How much of each row is text; the rest is padding."""


@dataclass(frozen=True)
class Serving:
    """How an MLflow model, which runs without this package, reads its input."""

    code: Path
    """A Python file to copy into the model. Its `read(model_input, settings)` returns the feeds."""
    settings: dict[str, Any]
    """The second argument of that function, which is stored as JSON."""
    columns: dict[str, str]
    """The kind of each column of the DataFrame that the model takes."""


def count_lines(path: Path) -> int | None:
    """Estimates a file's number of lines from its first megabyte."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(2**20)
    return start.count(b"\n") * path.stat().st_size // max(1, len(start))


class Form(ABC):
    """Reads and encodes one kind of raw row. `Schema.form` names it."""

    kind: ClassVar[str] = "form"
    source_hint: ClassVar[str] = ""
    """Text to add to the message about a missing file."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.cut_rows = 0
        """How many of the rows encoded so far had more text than the tokenizer takes."""

    # Reading

    @abstractmethod
    def read(self, source: Any, size: int, keep: Sequence[str] = ()) -> Iterator[Chunk]:
        """Yields chunks of up to `size` rows, from a Path or whatever was given to `predict`.
        `keep` names the columns to copy to the output."""

    @abstractmethod
    def blank(self) -> Chunk:
        """Returns one valid row, from which the output's columns are found for an empty input."""

    def count_rows(self, path: Path) -> int | None:
        """Returns a quick estimate for the progress bar."""
        return None

    def notes(self) -> list[str]:
        """Returns warnings about the rows that `read` has yielded."""
        cut = f"{self.cut_rows:,} row(s) had more text than the model reads, and were cut."
        return [cut] if self.cut_rows else []

    def fallback_data(self) -> DataSpec | None:
        """Returns a spec that can read labelled rows when the run's data plugin is missing."""
        return None

    # Encoding

    @abstractmethod
    def encode(self, rows: Any) -> NDArray[Any] | dict[str, NDArray[Any]]:
        """Returns the model's input or named inputs, before the schema's mean and scale apply."""

    @property
    def text_columns(self) -> list[str]:
        """The feeds that hold free text. The schema's tokenizer turns them into named inputs,
        and what `encode` gives joins those as `features`."""
        return []

    # Export

    def feeds(self, rows: Any) -> dict[str, NDArray[Any]]:
        """Returns raw rows as an export takes them: the inputs of `onnx_front`, then any text."""
        encoded = self.encode(rows)
        return encoded if isinstance(encoded, dict) else {"input": encoded}

    def onnx_front(self, opset: int) -> onnx.ModelProto | None:
        """Returns a one-output graph that does what `encode` does, or None to feed encoded rows."""
        return None

    def serving(self) -> Serving | None:
        """Returns how the MLflow model reads its input, or None if it takes the feeds directly."""
        return None
