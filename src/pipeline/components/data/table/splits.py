"""Decides which split each row of a table goes to.

Encodes a table's rows into splits, in memory or on disk.

Names the cells that lie absurdly far from the rest of their column.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.components.data.copies import (
    CHUNK_CELLS,
    Codes,
    Placement,
    RowKeys,
    as_codes,
    as_splits,
    keys_of_rows,
    target_part,
    text_numbers,
)
from pipeline.components.data.partition import RowNumbers, class_weights, partition
from pipeline.components.data.splits import TensorSplit, TokenSplit, Weights
from pipeline.components.data.table import stream
from pipeline.components.data.table.cells import Distinct, Floats, read_values, timestamps
from pipeline.components.data.table.columns import (
    WILD,
    WILD_RANGES,
    Column,
    Preprocessing,
    Unusual,
    list_override,
)
from pipeline.components.data.table.encode import Inputs, encode, model_precision, typed_columns
from pipeline.components.data.table.formats import TableFile
from pipeline.components.data.table.leaks import SplitRows
from pipeline.components.data.table.stream import StreamedSplit
from pipeline.components.data.table.targets import (
    LabelledRows,
    distinct_targets,
    find_wild_targets,
    tame_targets,
)
from pipeline.components.tasks import infer_task, task_of, task_type
from pipeline.core.plugin.data import DataContext, Schema, Split


class Division:
    """Iterates over (split, rows), in one piece for each split unless the table streams."""

    def __init__(self, source: LabelledRows, task: str | None) -> None:
        """Makes the plain split. `task` is that of a schema which is reused."""
        self._source, spec = source, source.spec
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._groups: RowNumbers | None = None
        self._times: Floats | None = None
        if source.whole is None and not (spec.group or spec.time or spec.folds):
            codes: list[Codes] = []
            self.train, targets = stream.survey(self._assigned(codes), spec)
            self._codes = np.concatenate(codes)
            self.targets = distinct_targets(targets, spec.targets)[0]
            self.task = task or infer_task(self.targets, spec.task)
            return
        # These need all rows at once, so even a streamed table keeps these columns in memory.
        keys = pa.concat_tables(map(self._keys, source.chunks()))
        self.targets, which = distinct_targets(keys, spec.targets)
        """The different targets of all rows."""
        self.task = task or infer_task(self.targets, spec.task)
        self._groups = _group_codes(keys[spec.group]) if spec.group else None
        self._times = keys.column(keys.num_columns - 1).to_numpy() if spec.time else None
        classes = which if self._has_classes else None
        splits = partition(len(keys), spec, classes, self._groups, self._times)
        self._codes = as_codes(splits, len(keys))
        self.train = self._training_rows()
        """The training rows, or a sample of them."""

    def correct(self, columns: Sequence[Column], context: DataContext) -> bool:
        """Places copies and a parent's rows, which are known by the columns that the model reads.

        Returns whether any row has moved.
        """
        rows = row_keys(self._source, columns)
        classes = target_part(rows.keys) if self._has_classes else None
        self.placement = Placement(
            self._source.spec, context, rows, classes, self._groups, self._times
        )
        self.row_splits = self.placement.place(self._codes)
        plain, self._codes = self._codes, self.row_splits.splits
        if self._source.spec.folds or self._groups is not None or self._times is not None:
            self._describe(as_splits(self._codes), self._groups, self._times)
        if np.array_equal(plain, self._codes):
            return False
        self.train = self._training_rows()
        return True

    def __iter__(self) -> Iterator[tuple[str, pa.Table]]:
        first = 0
        for rows in self._source.chunks():
            yield from _by_split(rows, self._codes[first : first + len(rows)])
            first += len(rows)

    @property
    def _has_classes(self) -> bool:
        return task_type(self.task).has_classes and self.targets.ndim == 1

    def _assigned(self, codes: list[Codes]) -> Iterator[tuple[str, pa.Table]]:
        """The first pass over a streamed table, which adds each chunk's splits to `codes`."""
        for rows, own in stream.assign(self._source.chunks(), self._source.spec):
            codes.append(own)
            yield from reversed(list(_by_split(rows, own)))

    def _training_rows(self) -> pa.Table:
        if self._source.whole is not None:
            return next(iter(self))[1]
        return stream.survey(self, self._source.spec)[0]

    def _keys(self, rows: pa.Table) -> pa.Table:
        """The targets, the group as text, and last the time as a number."""
        spec = self._source.spec
        keys = rows.select(spec.targets)
        if spec.group:
            distinct = Distinct.of(rows[spec.group], self._source.file.notation.missing)
            keys = keys.append_column(spec.group, distinct.categories().take(distinct.indices))
        times = self._source.times(rows)
        return keys if times is None else keys.append_column("", pa.array(times))

    def _describe(
        self, splits: dict[str, RowNumbers], groups: RowNumbers | None, times: Floats | None
    ) -> None:
        spec, time = self._source.spec, self._source.time
        if spec.folds:
            self.notes.append(f"Validating on fold {spec.fold} of folds 0 to {spec.folds - 1}.")
        if groups is not None:
            counts = (f"{len(np.unique(groups[rows])):,} {name}" for name, rows in splits.items())
            self.notes.append(f"Groups by {spec.group}: {', '.join(counts)}.")
            if alone := int((groups < 0).sum()):
                self.notes.append(f"Each of the {alone:,} rows with no {spec.group} is a group.")
        held = {name: rows for name, rows in splits.items() if name != "train"}
        if time and times is not None and held:
            firsts = np.array([times[rows].min() for rows in held.values()])
            shown = [f"{first:.15g}" for first in firsts]
            if time.kind == "date":
                shown = [str(moment).removesuffix(" 00:00:00") for moment in timestamps(firsts)]
            starts = (f"{name} from {first}" for name, first in zip(held, shown, strict=True))
            self.notes.append(f"Split by {time.name}: {', '.join(starts)}.")
            if later := int((times[splits["train"]] > firsts.min()).sum()):
                self.warnings.append(
                    f"possible leak: the groups overlap in time, so {later:,} training rows are "
                    "later than a held-out row. For a split by time alone, leave data.group out."
                )


def row_keys(source: LabelledRows, columns: Sequence[Column]) -> RowKeys:
    """Of the values as they are read, so that a file's format and notation do not matter."""
    notation, step = source.file.notation, max(1, CHUNK_CELLS // len(columns))

    def text_cells(cells: pa.ChunkedArray, missing: Sequence[str]) -> Floats:
        distinct = Distinct.of(cells, missing)
        return text_numbers(distinct.categories().to_pylist())[distinct.indices]

    def input_cells(rows: pa.Table, column: Column) -> Floats:
        if column.is_scaled:
            return model_precision(column, read_values(rows[column.name], column, notation))
        return text_cells(rows[column.name], notation.missing)

    def target_cells(cells: pa.ChunkedArray) -> Floats:
        return text_cells(cells, ()) if cells.type == pa.string() else np.asarray(cells, np.float64)

    def chunks() -> Iterator[tuple[Floats, Floats]]:
        for chunk in source.chunks():
            for first in range(0, len(chunk), step):
                rows = chunk[first : first + step]
                inputs = [input_cells(rows, column) for column in columns]
                targets = [target_cells(rows[name]) for name in source.spec.targets]
                yield np.column_stack(inputs), np.column_stack(targets)

    return keys_of_rows(chunks, [column.kind == "category" for column in columns])


def _by_split(rows: pa.Table, codes: Codes) -> Iterator[tuple[str, pa.Table]]:
    return ((name, rows.take(numbers)) for name, numbers in as_splits(codes).items())


def _group_codes(cells: pa.ChunkedArray) -> NDArray[Any]:
    """A row with no group is one by itself, with a code below 0."""
    codes = pc.dictionary_encode(cells).combine_chunks().indices.to_numpy()
    return np.where(pc.equal(cells, ""), -1 - np.arange(len(codes)), codes)


MEMORY_INPUT_BYTES = 2**29


class SplitBuilder:
    def __init__(
        self, source: LabelledRows, schema: Schema, parts: Iterable[tuple[str, pa.Table]]
    ) -> None:
        """`parts` are rows, each with the name of their split."""
        self.source, self.schema, self._task = source, schema, task_of(schema)
        self.stored = Preprocessing.of(schema)
        self.unusual: dict[str, Unusual] = defaultdict(Unusual)
        self.held_rows: list[SplitRows] = []
        """The first piece of each split other than `train`, for the leak checks."""
        input_bytes = 4 * source.count * schema.input_shape[0]
        too_wide = source.spec.stream is None and input_bytes > MEMORY_INPUT_BYTES
        self.splits: dict[str, Split]
        if source.whole is not None and not too_wide:
            self.splits = {name: self._in_memory(name, rows) for name, rows in parts}
        else:
            self.splits = dict(self._on_disk(parts))
        for name, split in self.splits.items():
            split.warnings = self.unusual[name].lines()

    def targets(self, name: str, rows: pa.Table) -> NDArray[Any]:
        rows = tame_targets(rows, self.stored.wild_targets) if name == "train" else rows
        values, which = distinct_targets(rows, self.source.spec.targets)
        return np.asarray(self._task.encode(values, f"'{self.source.file.path}'")[which])

    def _encode(self, name: str, rows: pa.Table) -> tuple[Inputs, NDArray[Any], Weights | None]:
        notation, weight = self.source.file.notation, self.source.spec.weight
        targets = self.targets(name, rows)
        if name != "train" and name not in self.unusual:
            self.held_rows.append(SplitRows(rows, notation, targets))
        typed = typed_columns(rows, self.stored.columns, notation)
        inputs = encode(self.schema, typed, self.unusual[name])
        return inputs, targets, np.array(rows[weight]) if weight else None

    def _in_memory(self, name: str, rows: pa.Table) -> Split:
        inputs, targets, weights = self._encode(name, rows)
        by_row = None
        if name == "train" and (setting := self.source.spec.class_weights):
            counts = np.bincount(targets.ravel().clip(0).astype(int), minlength=self.schema.outputs)
            by_row = class_weights(setting, self.schema, counts)[targets]
        stored = self.stored
        if stored.texts:
            cells = (Distinct.of(rows[c.name], stored.notation.missing) for c in stored.texts)
            texts = [column.text.take(column.indices).to_pylist() for column in cells]
            return TokenSplit(self.schema, texts, inputs, targets, weights, by_row)
        return TensorSplit(inputs, targets, weights, by_row)

    def _on_disk(self, parts: Iterable[tuple[str, pa.Table]]) -> dict[str, StreamedSplit]:
        spec, size = self.source.spec, self.source.file.chunk_rows
        streams: dict[str, StreamedSplit] = {}
        for name, rows in parts:
            if name not in streams:
                streams[name] = StreamedSplit(self.schema, spec.shuffle_pool, bool(spec.weight))
            for first in range(0, len(rows), size):
                streams[name].append(*self._encode(name, rows[first : first + size]))
        if "train" in streams and spec.class_weights:
            train = streams["train"]
            train.class_weights = class_weights(spec.class_weights, self.schema, train.class_counts)
        return streams


MOST_COLUMNS = 5
READ_AS = "Such a value is read as the nearer end of the others' range"


def wild_cells(built: SplitBuilder, train: pa.Table) -> list[str]:
    """A warning for each of the first columns that have any. Each costs a pass over the file."""
    lines = (_name_cell(built.source.file, *found) for found in _wild_columns(built, train))
    return list(filter(None, itertools.islice(lines, MOST_COLUMNS)))


def _wild_columns(built: SplitBuilder, train: pa.Table) -> Iterator[tuple[Column, int, str]]:
    source = built.source
    if task_of(built.schema).predicts_amounts:
        rows = train if source.whole is None else source.whole
        stored = [column for column in built.stored.wild_targets if column.name in source.names]
        found = [*find_wild_targets(rows, source.targets), *stored]
        for column in {column.name: column for column in found}.values():
            values = np.asarray(rows[column.name], np.float64)
            effect = f"{READ_AS} in training, and is scored as it is in a held-out row"
            yield column, int((column.tame(values) != values).sum()), effect
    for column in built.stored.columns:
        if count := sum(unusual[column.name, WILD] for unusual in built.unusual.values()):
            yield column, count, READ_AS


def _name_cell(file: TableFile, column: Column, count: int, effect: str) -> str | None:
    least, most = column.limits(WILD_RANGES)

    def is_wild(cells: pa.ChunkedArray) -> NDArray[np.bool_]:
        values = read_values(cells, column, file.notation)
        return (values < least) | (values > most)

    if not (found := file.find_cell(column.name, is_wild)):
        return None
    place, cell = found
    others = f" ({count - 1:,} more like it)" if count > 1 else ""
    return (
        f"{place}: column '{column.name}' holds {cell[:60]}, far from its other values{others}. "
        f"{effect}. If it is a mistake, correct it or set {list_override('data.missing', cell)}."
    )
