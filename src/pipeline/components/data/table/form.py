"""The `table` form: a row has named columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.core.plugin.form import Chunk, Form, Serving, count_lines
from pipeline.core.plugin.hooks import hookimpl

if TYPE_CHECKING:
    import onnx
    from numpy.typing import NDArray

    from pipeline.core.plugin.data import Schema


class TableForm(Form):
    """A row has named columns."""

    def __init__(self, schema: Schema) -> None:
        from pipeline.components.data.table.encode import UnusualCounts

        super().__init__(schema)
        self._unusual = UnusualCounts()

    def read(self, source: Any, size: int, keep: Sequence[str] = ()) -> Iterator[Chunk]:
        from pipeline.components.data.table.frames import read_in_memory
        from pipeline.components.data.table.reader import read_as_written, read_for_prediction

        kept = read_as_written(source, self.schema, keep) if keep else None
        read = read_for_prediction if isinstance(source, Path) else read_in_memory
        for table in read(source, self.schema):
            columns = dict(zip(keep, next(kept).columns, strict=True)) if kept else {}
            for first in range(0, len(table), size):
                span = slice(first, first + size)
                yield Chunk(table[span], {name: cells[span] for name, cells in columns.items()})

    def notes(self) -> list[str]:
        return super().notes() + self._unusual.lines()

    def blank(self) -> Chunk:
        import pyarrow as pa

        columns = self.schema.preprocessing["columns"]
        return Chunk(pa.table({column["name"]: [""] for column in columns}))

    def count_rows(self, path: Path) -> int | None:
        import pyarrow.parquet

        from pipeline.components.data.table.reader import PARQUET_SUFFIXES

        if not path.is_file():
            return None
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return int(pyarrow.parquet.read_metadata(path).num_rows)
        is_plain = path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".txt")
        return count_lines(path) if is_plain else None

    def encode(self, rows: Any) -> NDArray[Any]:
        from pipeline.components.data.table.encode import encode

        return encode(self.schema, rows, self._unusual)

    @property
    def text_columns(self) -> list[str]:
        columns = self.schema.preprocessing["columns"]
        return [column["name"] for column in columns if column["kind"] == "text"]

    def feeds(self, rows: Any) -> dict[str, NDArray[Any]]:
        from pipeline.components.data.table.encode import onnx_feeds

        return onnx_feeds(self.schema, rows)

    def onnx_front(self, opset: int) -> onnx.ModelProto | None:
        from pipeline.components.data.table import onnx_front

        return onnx_front.build(self.schema, opset) if self.schema.input_shape[0] else None

    def serving(self) -> Serving:
        from pipeline.components.data.table.columns import READING, Preprocessing

        stored = Preprocessing.of(self.schema)
        settings = stored.model_dump(include={"columns": {"__all__": READING}, "notation": True})
        kinds: dict[str, str] = {column.name: column.kind for column in stored.columns}
        return Serving(Path(__file__).with_name("cells.py"), settings, kinds)


@hookimpl
def pipeline_components() -> dict[str, type[Form]]:
    return {"table": TableForm}
