"""Checks, splits, fits and encodes a table."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.class_weights import class_weights
from pipeline.data.partition import HELD_BACK, partition
from pipeline.data.splits import TensorSplit, Weights
from pipeline.data.table import stream
from pipeline.data.table.columns import MISSING_MARKS, Notation, Preprocessing
from pipeline.data.table.encode import Inputs, encode, typed_columns
from pipeline.data.table.labelled import LabelledRows, distinct_targets
from pipeline.data.table.layout import Request
from pipeline.data.table.notes import Notes
from pipeline.data.table.reader import open_table
from pipeline.data.table.schema import feature_names, fit_inputs, fit_labels
from pipeline.data.table.specs import Table
from pipeline.plugin.data import Data, DataContext, Split
from pipeline.plugin.schema import Schema
from pipeline.tasks import TARGET_FIELDS, infer_task, task_of, task_type

SAMPLE_ROWS = 64
MEMORY_INPUT_BYTES = 2**29
Parts = Iterable[tuple[str, pa.Table]]


def load(spec: Table, context: DataContext) -> Data:
    data = _load(spec, context)
    pa.default_memory_pool().release_unused()  # Arrow would hold on to the raw rows' memory.
    return data


def _load(spec: Table, context: DataContext) -> Data:
    context.require_form("table")
    known = context.schema
    schema = None if context.new_targets else known
    file = open_table(spec.path, Request([spec.target], spec.skip_rows), _notation(spec, known))
    file.accept_spellings([*spec.exclude, spec.weight, spec.target])
    found = Notes()
    features = feature_names(spec, file, known, found)
    with file.explaining():
        source = LabelledRows(spec, file, features, schema)
        parts: Parts
        if source.whole is None:
            train, targets = stream.survey(source.chunks(), spec)
            parts = stream.assign(source.chunks(), spec)
        else:
            targets = source.whole[spec.target]
        values, classes = distinct_targets(targets)
        task = (schema.task if schema else None) or infer_task(values, spec.task)
        if source.whole is not None:
            cuts = partition(source.count, spec, classes if task_type(task).has_classes else None)
            parts = [(name, source.whole.take(indices)) for name, indices in cuts.items()]
            train = parts[0][1]
        if schema is None:
            outputs = fit_labels(source, task, values, train)
            if known:
                inputs = known.model_dump(exclude=set(TARGET_FIELDS))
            else:
                inputs = fit_inputs(spec, file, train.select(features), found)
            if source.target.unit:
                inputs["preprocessing"]["target_unit"] = source.target.unit
            schema = Schema(**inputs, **outputs)
        splits = _encode_splits(parts, source, schema)
        sample = _sample(typed_columns(train, Preprocessing.of(schema).columns, file.notation))
    notes = found.lines(schema, spec.target) + source.notes()
    paths = file.paths
    for name in HELD_BACK:
        if isinstance(path := getattr(spec, name), str):
            splits[name], skipped, files = _read_split(spec, path, schema)
            notes += skipped
            paths += files
    splits = {name: splits[name] for name in ("train", *HELD_BACK) if name in splits}
    return Data(schema, splits, _fingerprint(paths), sample, spec.path, notes)


def load_split(spec: Table, path: str, schema: Schema) -> Split:
    return _read_split(spec, path, schema)[0]


def _read_split(spec: Table, path: str, schema: Schema) -> tuple[Split, list[str], list[Path]]:
    stored = Preprocessing.of(schema)
    names = [column.name for column in stored.columns]
    given = _notation(spec, schema).model_dump(exclude_none=True)
    notation = stored.notation.model_copy(update=given)
    file = open_table(path, Request([*names, spec.target], like_training=True), notation)
    file.accept_spellings([spec.weight])
    notes = []
    if spec.weight and spec.weight not in file.names:
        notes.append(f"{file.path.name} has no '{spec.weight}', so its rows count equally.")
        spec = spec.model_copy(update={"weight": None})
    with file.explaining():
        source = LabelledRows(spec, file, names, schema)
        chunks = source.chunks() if source.whole is None else [source.whole]
        splits = _encode_splits((("extra", rows) for rows in chunks), source, schema)
    return splits["extra"], notes + source.notes(), file.paths


def _notation(spec: Table, known: Schema | None) -> Notation:
    usual = Preprocessing.of(known).notation.missing if known else MISSING_MARKS
    marks = dict.fromkeys(["", *(mark for mark in usual if mark not in spec.not_missing)])
    return Notation(
        missing=tuple(marks | dict.fromkeys(spec.missing)),
        decimal=spec.decimal,
        dates=spec.date_format,
        delimiter=spec.delimiter,
        encoding=spec.encoding,
        sheet=spec.sheet,
        names=tuple(spec.names or ()),
        targets=(spec.target,) if spec.names else (),
    )


def _encode_splits(parts: Parts, source: LabelledRows, schema: Schema) -> dict[str, Split]:
    spec, columns = source.spec, Preprocessing.of(schema).columns

    def encoded(rows: pa.Table) -> tuple[Inputs, NDArray[Any], Weights | None]:
        values, which = distinct_targets(rows[spec.target])
        return (
            encode(schema, typed_columns(rows, columns, source.file.notation)),
            task_of(schema).encode(values, f"'{source.file.path}'")[which],
            np.array(rows[spec.weight]) if spec.weight else None,
        )

    input_bytes = 4 * source.count * schema.input_shape[0]
    too_wide = spec.stream is None and input_bytes > MEMORY_INPUT_BYTES
    splits: dict[str, Split] = {}
    if source.whole is not None and not too_wide:
        for name, rows in parts:
            inputs, targets, weights = encoded(rows)
            by_row = None
            if name == "train" and spec.class_weights:
                counts = np.bincount(targets.ravel().clip(0).astype(int), minlength=schema.outputs)
                by_row = class_weights(spec.class_weights, schema, counts)[targets]
            splits[name] = TensorSplit(inputs, targets, weights, by_row)
        return splits
    streams: dict[str, stream.StreamedSplit] = {}
    for name, rows in _in_chunks(parts, source.file.chunk_rows):
        if name not in streams:
            streams[name] = stream.StreamedSplit(schema, spec.shuffle_pool, bool(spec.weight))
        streams[name].append(*encoded(rows))
    if "train" in streams and spec.class_weights:
        train = streams["train"]
        train.class_weights = class_weights(spec.class_weights, schema, train.class_counts)
    return dict(streams)


def _in_chunks(parts: Parts, size: int) -> Iterator[tuple[str, pa.Table]]:
    for name, rows in parts:
        yield from ((name, rows[first : first + size]) for first in range(0, len(rows), size))


def _sample(rows: pa.Table) -> pa.Table:
    """Rows from all over the table, after the first gap of each column."""
    gaps = (np.flatnonzero(cells.is_null(nan_is_null=True))[:1] for cells in rows.columns)
    spread = np.linspace(0, len(rows) - 1, SAMPLE_ROWS).astype(int)
    picked = dict.fromkeys([*np.concatenate(list(gaps))[: SAMPLE_ROWS // 4], *spread])
    return rows.take(list(picked)[:SAMPLE_ROWS]).combine_chunks()


def _fingerprint(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
