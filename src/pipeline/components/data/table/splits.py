"""Encodes a table's rows into splits, in memory or on disk, and warns of the outliers it met."""

import itertools
import mmap
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from pipeline.components.data.partition import class_totals, class_weights
from pipeline.components.data.splits import TensorSplit, TokenSplit, Weights, rank_part
from pipeline.components.data.table.cells import DistinctCells, read_values
from pipeline.components.data.table.columns import (
    OUTLIER_RANGES,
    Column,
    Preprocessing,
    list_override,
)
from pipeline.components.data.table.encode import (
    OUTLIER,
    Inputs,
    UnusualCounts,
    encode,
    typed_columns,
)
from pipeline.components.data.table.formats import TableFile
from pipeline.components.data.table.leaks import SplitRows
from pipeline.components.data.table.targets import (
    LabelledRows,
    clip_targets,
    distinct_targets,
    find_target_outliers,
)
from pipeline.components.tasks import task_of
from pipeline.core.errors import RunError
from pipeline.core.plugin.data import SPLIT_VERSION, Batch, Plan, Schema, Split

MEMORY_INPUT_BYTES = 2**29
POOL_BYTES = 2**28
BLOCKS_IN_A_POOL = 256
MOST_WARNINGS = 5
CLIPPING_NOTE = "Such a value is read as the nearer end of the others' range"


class StreamedSplit(Split):
    """Rows on disk in compressed blocks. The file has no name, so even a kill leaves nothing."""

    rows: int

    def __init__(self, schema: Schema, pool_rows: int, weighted: bool) -> None:
        self.rows = 0
        self.weighted = weighted
        self.example = task_of(schema).example_targets(1).numpy()
        self.class_weights: Weights | None = None
        """There is one weight for each class."""
        self.input_width = schema.input_shape[0]
        self.width = self.input_width + self.example.size + 1  # The last is the weight.
        pool_rows = max(1, min(pool_rows, POOL_BYTES // (4 * self.width)))
        self.block_rows = -(-pool_rows // BLOCKS_IN_A_POOL)
        self.pool_blocks = pool_rows // self.block_rows
        self.first_rows, self.offsets = array("q", [0]), array("q", [0])
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def append(self, inputs: Inputs, targets: NDArray[np.generic], weights: Weights | None) -> None:
        records = np.ones((len(inputs), self.width), np.float32)
        records[:, : self.input_width] = inputs
        records[:, self.input_width : -1] = targets.reshape(len(inputs), -1)
        if weights is not None:
            records[:, -1] = weights
        try:
            for first in range(0, len(records), self.block_rows):
                block = records[first : first + self.block_rows]
                self.offsets.append(self.offsets[-1] + self.file.write(pa.compress(block, "zstd")))
                self.rows += len(block)
                self.first_rows.append(self.rows)
            self.file.flush()
        except OSError as error:
            raise RunError(
                f"Cannot keep the streamed rows in {tempfile.gettempdir()}: {error}. "
                "Set TMPDIR to a folder with room."
            ) from error

    def batches(self, plan: Plan) -> Iterator[Batch]:
        waiting = np.empty((0, self.width), np.float32)
        for pool in self._pools(plan):
            needed = -len(waiting) % plan.batch_size
            waiting, pool = np.concatenate([waiting, pool[:needed]]), pool[needed:]
            if len(waiting) == plan.batch_size:
                yield self._batch(waiting, plan)
            elif len(waiting):
                continue
            whole = len(pool) - len(pool) % plan.batch_size
            for first in range(0, whole, plan.batch_size):
                yield self._batch(pool[first : first + plan.batch_size], plan)
            waiting = pool[whole:].copy()
        if len(waiting):
            yield self._batch(waiting, plan)

    def _pools(self, plan: Plan) -> Iterator[Inputs]:
        """Yields pools of blocks. Shuffled ones come from all over the file, to mix sorted rows."""
        sizes = np.diff(-(-np.array(self.first_rows) // plan.every_nth))
        order = np.arange(len(sizes))
        if plan.shuffle:
            np.random.default_rng([plan.seed, plan.epoch]).shuffle(order)
        to_skip = plan.start * plan.batch_size
        step = self.pool_blocks if plan.shuffle else min(self.pool_blocks, 16)
        for first in range(0, len(order), step):
            blocks = order[first : first + step]
            size = int(sizes[blocks].sum())
            if to_skip < size:
                places = np.arange(size)
                if plan.shuffle:
                    np.random.default_rng([plan.seed, plan.epoch, first, 2]).shuffle(places)
                pool = np.empty((size, self.width), np.float32)
                for block, end in zip(blocks, sizes[blocks].cumsum(), strict=True):
                    pool[places[end - sizes[block] : end]] = self._read(block, plan.every_nth)
                yield pool[to_skip:]
            to_skip = max(0, to_skip - size)

    def _read(self, block: int, every_nth: int) -> Inputs:
        start, end = self.offsets[block : block + 2]
        first, last = self.first_rows[block : block + 2]
        # Forked processes share a file's position, so this maps the block instead of seeking.
        # A map of the whole file would count as this process's memory.
        base, file = start - start % mmap.ALLOCATIONGRANULARITY, self.file.fileno()
        with mmap.mmap(file, end - base, access=mmap.ACCESS_READ, offset=base) as mapped:
            packed = mapped[start - base :]
        unpacked = pa.decompress(packed, (last - first) * self.width * 4, "zstd")
        records = np.frombuffer(unpacked, np.float32)
        return records.reshape(-1, self.width)[-first % every_nth :: every_nth]

    def _batch(self, records: Inputs, plan: Plan) -> Batch:
        targets = records[:, self.input_width : -1].astype(self.example.dtype)
        targets = targets.reshape(len(records), *self.example.shape[1:])
        weights = records[:, -1] if self.weighted else None
        if plan.training and self.class_weights is not None:
            weights = records[:, -1] * self.class_weights[targets]
        part, weight, share = rank_part(len(records), weights, plan)
        inputs = torch.from_numpy(records[part, : self.input_width].copy())
        own = None if weights is None else torch.from_numpy(weights[part].copy())
        return Batch(inputs, torch.from_numpy(targets[part]), own, len(records), weight, share)


class SplitBuilder:
    """Encodes the rows of each split. The result is in `splits`."""

    def __init__(
        self,
        source: LabelledRows,
        schema: Schema,
        parts: Iterable[tuple[str, pa.Table]],
        split_version: int = SPLIT_VERSION,
    ) -> None:
        """`parts` are rows, each with the name of their split."""
        self.source, self.schema, self._task = source, schema, task_of(schema)
        self.stored = Preprocessing.of(schema)
        self._class_totals, self._balances_weights = np.zeros(schema.outputs), split_version > 1
        self.unusual: dict[str, UnusualCounts] = defaultdict(UnusualCounts)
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
        rows = clip_targets(rows, self.stored.wild_targets) if name == "train" else rows
        values, which = distinct_targets(rows, self.source.spec.targets)
        return np.asarray(self._task.encode(values, f"'{self.source.file.path}'")[which])

    def _encode(self, name: str, rows: pa.Table) -> tuple[Inputs, NDArray[Any], Weights | None]:
        notation, weight = self.source.file.notation, self.source.spec.weight
        targets = self.targets(name, rows)
        if name != "train" and name not in self.unusual:
            self.held_rows.append(SplitRows(rows, notation, targets))
        typed = typed_columns(rows, self.stored.columns, notation)
        inputs = encode(self.schema, typed, self.unusual[name])
        weights = np.array(rows[weight]) if weight else None
        if name == "train" and self.source.spec.class_weights:
            counted = weights if self._balances_weights else None
            self._class_totals += class_totals(self.schema, targets, counted)
        return inputs, targets, weights

    def _in_memory(self, name: str, rows: pa.Table) -> Split:
        inputs, targets, weights = self._encode(name, rows)
        by_class = self._class_weights() if name == "train" else None
        by_row = None if by_class is None else by_class[targets]
        stored = self.stored
        if stored.texts:
            cells = (DistinctCells.of(rows[c.name], stored.notation.missing) for c in stored.texts)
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
        if "train" in streams:
            streams["train"].class_weights = self._class_weights()
        return streams

    def _class_weights(self) -> Weights | None:
        setting = self.source.spec.class_weights
        return class_weights(setting, self.schema, self._class_totals) if setting else None


def outlier_warnings(built: SplitBuilder, train: pa.Table) -> list[str]:
    """Warns of the first few columns with outliers. Each warning costs a pass over the file."""
    file = built.source.file
    lines = (_outlier_warning(file, *found) for found in _outlier_columns(built, train))
    return list(filter(None, itertools.islice(lines, MOST_WARNINGS)))


def _outlier_columns(built: SplitBuilder, train: pa.Table) -> Iterator[tuple[Column, int, str]]:
    """Yields each column that has outliers, with their number and what becomes of them."""
    source = built.source
    if task_of(built.schema).predicts_amounts:
        rows = train if source.whole is None else source.whole
        stored = [column for column in built.stored.wild_targets if column.name in source.names]
        found = [*find_target_outliers(rows, source.targets), *stored]
        for column in {column.name: column for column in found}.values():
            values = np.asarray(rows[column.name], np.float64)
            effect = f"{CLIPPING_NOTE} in training, and is scored as it is in a held-out row"
            yield column, int((column.clip_outliers(values) != values).sum()), effect
    for column in built.stored.columns:
        if count := sum(unusual[column.name, OUTLIER] for unusual in built.unusual.values()):
            yield column, count, CLIPPING_NOTE


def _outlier_warning(file: TableFile, column: Column, count: int, effect: str) -> str | None:
    least, most = column.limits(OUTLIER_RANGES)

    def is_outlier(cells: pa.ChunkedArray) -> NDArray[np.bool_]:
        values = read_values(cells, column, file.notation)
        return (values < least) | (values > most)

    found = file.find_cell(column.name, is_outlier)
    if not found:
        return None
    place, cell = found
    others = f" ({count - 1:,} more like it)" if count > 1 else ""
    return (
        f"{place}: column '{column.name}' holds {cell[:60]}, far from its other values{others}. "
        f"{effect}. If it is a mistake, correct it or set {list_override('data.missing', cell)}."
    )
