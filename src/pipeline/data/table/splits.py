"""Encodes a table's rows into splits, in memory or on disk."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.class_weights import class_weights
from pipeline.data.splits import TensorSplit, Weights
from pipeline.data.table.cells import Distinct
from pipeline.data.table.columns import Preprocessing
from pipeline.data.table.encode import Inputs, encode, typed_columns
from pipeline.data.table.labelled import LabelledRows
from pipeline.data.table.leaks import SplitRows
from pipeline.data.table.notes import Unusual
from pipeline.data.table.stream import StreamedSplit
from pipeline.data.table.targets import distinct_targets, tame_targets
from pipeline.data.tokens import TokenSplit
from pipeline.plugin.data import Split
from pipeline.plugin.schema import Schema
from pipeline.tasks import task_of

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
