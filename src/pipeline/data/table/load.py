"""Checks, splits, fits and encodes a table."""

import copy
import dataclasses
import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa

from pipeline.data.partition import HELD_BACK
from pipeline.data.table.columns import MISSING_MARKS, Notation, Preprocessing
from pipeline.data.table.division import Division, row_keys
from pipeline.data.table.encode import typed_columns
from pipeline.data.table.labelled import LabelledRows
from pipeline.data.table.layout import ReadOptions
from pipeline.data.table.leaks import SplitRows, find_leaks
from pipeline.data.table.notes import Notes
from pipeline.data.table.reader import open_table
from pipeline.data.table.schema import feature_names, fit_schema
from pipeline.data.table.specs import TableData
from pipeline.data.table.splits import SplitBuilder
from pipeline.data.table.wild import wild_cells
from pipeline.errors import UserError
from pipeline.plugin.data import Data, DataContext, Split
from pipeline.plugin.schema import Schema

SAMPLE_ROWS = 64


def load(spec: TableData, context: DataContext) -> Data:
    data = _load(spec, context)
    pa.default_memory_pool().release_unused()  # Arrow would hold on to the raw rows' memory.
    return data


def _load(spec: TableData, context: DataContext) -> Data:
    context.require_form("table")
    known = context.schema
    if context.preprocessing.tokenizer or (known and known.named_inputs):
        spec = _in_memory(spec)
    schema = None if context.new_targets else known
    file = open_table(spec.path, ReadOptions(spec.targets, spec.skip_rows), _notation(spec, known))
    file.accept_spellings([*spec.exclude, spec.weight, spec.group, spec.time, *spec.targets])
    found = Notes()
    features = feature_names(spec, file, known, found)
    with file.explaining():
        source = LabelledRows(spec, file, features, schema)
        division = Division(source, schema.task if schema else None)
        if schema:
            division.correct(Preprocessing.of(schema).columns, context)
        else:
            schema, found = _fit(source, division, features, context, found)
        built = SplitBuilder(source, schema, division)
        columns = built.stored.columns
        train = SplitRows(division.train, file.notation, built.targets("train", division.train))
        sample = _sample(typed_columns(division.train, columns, file.notation))
        warnings = division.warnings + wild_cells(built, division.train)
    notes = found.lines(schema, spec.targets) + source.notes() + division.notes
    notes += division.placement.notes
    splits, held, paths = built.splits, built.held_rows, file.paths
    for name in HELD_BACK:
        if isinstance(path := getattr(spec, name), str):
            other, remarks = _read_split(spec, path, schema, name)
            splits |= other.splits
            notes += remarks + [f"{Path(path).name}, {line}" for line in splits[name].warnings]
            held += other.held_rows
            paths += other.source.file.paths
            if context.inherited is not None:
                division.placement.check_given_split(name, row_keys(other.source, columns))
    warnings += division.placement.warnings + find_leaks(spec, columns, train, held)
    splits = {name: splits[name] for name in ("train", *HELD_BACK) if name in splits}
    data = Data(schema, splits, _fingerprint(paths), sample, spec.path, notes, warnings=warnings)
    return dataclasses.replace(data, row_splits=division.row_splits)


def _fit(
    source: LabelledRows,
    division: Division,
    features: list[str],
    context: DataContext,
    notes: Notes,
) -> tuple[Schema, Notes]:
    """Fits twice if rows have to move, since only a fit shows which columns make a row a copy."""
    second_notes = copy.deepcopy(notes)
    first = fit_schema(source, division, features, context, notes)
    if not division.correct(Preprocessing.of(first).columns, context):
        return first, notes
    second = fit_schema(source, division, features, context, second_notes)
    if _readings(second) == _readings(first):
        return second, second_notes
    # A resume finds the copies by the stored columns, so they must be those that were used here.
    kept = dataclasses.replace(context, schema=first)
    return fit_schema(source, division, features, kept, notes), notes


def _readings(schema: Schema) -> list[dict[str, object]]:
    """What decides the values that are read from each column's cells."""
    fields = {"name", "kind", "unit", "lenient", "date_format", "float64"}
    return [column.model_dump(include=fields) for column in Preprocessing.of(schema).columns]


def load_split(spec: TableData, path: str, schema: Schema) -> Split:
    return _read_split(spec, path, schema, "extra")[0].splits["extra"]


def _read_split(
    spec: TableData, path: str, schema: Schema, name: str
) -> tuple[SplitBuilder, list[str]]:
    stored = Preprocessing.of(schema)
    spec = _in_memory(spec) if stored.texts else spec
    names = [column.name for column in stored.columns]
    given = _notation(spec, schema).model_dump(exclude_none=True)
    notation = stored.notation.model_copy(update=given)
    file = open_table(path, ReadOptions([*names, *spec.targets], like_training=True), notation)
    file.accept_spellings([spec.weight, spec.group])
    notes = []
    if spec.weight and spec.weight not in file.names:
        notes.append(f"{file.path.name} has no '{spec.weight}', so its rows count equally.")
    absent = [key for key in ("weight", "group") if getattr(spec, key) not in file.names]
    spec = spec.model_copy(update=dict.fromkeys([*absent, "time"]))
    with file.explaining():
        source = LabelledRows(spec, file, names, schema)
        built = SplitBuilder(source, schema, ((name, rows) for rows in source.chunks()))
    return built, notes + source.notes()


def _in_memory(spec: TableData) -> TableData:
    if spec.stream:
        raise UserError("data.stream: a table with text is kept in memory. Leave data.stream out.")
    return spec.model_copy(update={"stream": False})


def _notation(spec: TableData, known: Schema | None) -> Notation:
    usual = Preprocessing.of(known).notation.missing if known else MISSING_MARKS
    marks = dict.fromkeys(["", *(mark for mark in usual if mark not in spec.not_missing)])
    return Notation(
        missing=tuple(marks | dict.fromkeys(spec.missing)),
        decimal=spec.decimal,
        thousands=True if spec.decimal else None,  # A mark that the user names leaves no doubt.
        dates=spec.date_format,
        delimiter=spec.delimiter,
        encoding=spec.encoding,
        sheet=spec.sheet,
        names=tuple(spec.names or ()),
        targets=tuple(spec.targets) if spec.names else (),
    )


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
