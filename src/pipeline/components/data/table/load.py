"""Loads a table: checks its columns, divides its rows, fits the schema and encodes the splits."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.components.data.copies import KeyedRows
from pipeline.components.data.partition import HELD_BACK
from pipeline.components.data.table.cells import WHITESPACE
from pipeline.components.data.table.columns import (
    MISSING_MARKS,
    READING,
    ColumnNotes,
    Notation,
    Preprocessing,
    kind_override,
)
from pipeline.components.data.table.division import Division, row_groups, row_keys
from pipeline.components.data.table.encode import typed_columns
from pipeline.components.data.table.fit import fit_columns
from pipeline.components.data.table.formats import TableFile
from pipeline.components.data.table.layout import ReadOptions
from pipeline.components.data.table.leaks import SplitRows, find_leaks
from pipeline.components.data.table.options import TableOptions
from pipeline.components.data.table.reader import open_table
from pipeline.components.data.table.splits import SplitBuilder, outlier_warnings
from pipeline.components.data.table.targets import (
    LabelledRows,
    clip_targets,
    distinct_targets,
    find_target_outliers,
)
from pipeline.components.tasks import TARGET_FIELDS, fit_targets, task_type
from pipeline.components.tasks.classification import MOST_INFERRED_CLASSES
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.data import TOKENIZER_FILE, Data, DataContext, Schema, Split
from pipeline.core.tokenizer import with_cleaning

MAX_INPUTS = 50_000
SAMPLE_ROWS = 64


def load_split(spec: TableOptions, path: str, schema: Schema) -> Split:
    return _read_split(spec, path, schema, "extra")[0].splits["extra"]


def read_keyed_rows(spec: TableOptions, path: str, schema: Schema) -> KeyedRows:
    built = _read_split(spec, path, schema, "extra")[0]
    keys = row_keys(built.source, built.stored.columns)
    return KeyedRows(built.splits["extra"], keys, row_groups(built.source))


def load(spec: TableOptions, context: DataContext) -> Data:
    data = _load(spec, context)
    pa.default_memory_pool().release_unused()  # Arrow would hold on to the raw rows' memory.
    return data


def _load(spec: TableOptions, context: DataContext) -> Data:
    context.require_form("table")
    known = context.schema
    if context.preprocessing.tokenizer or (known and known.named_inputs):
        spec = _in_memory(spec)
    schema = None if context.new_targets else known
    notation = _notation(spec, known, context.split_version)
    file = open_table(spec.path, ReadOptions(spec.targets, spec.skip_rows), notation)
    file.accept_spellings([*spec.exclude, spec.weight, spec.group, spec.time, *spec.targets])
    found = ColumnNotes()
    features = _feature_names(spec, file, known, found)
    with file.explaining():
        source = LabelledRows(spec, file, features, schema)
        division = Division(source, schema.task if schema else None)
        if schema:
            division.move_rows(Preprocessing.of(schema).columns, context)
        else:
            schema, found = _fit(source, division, features, context, found)
        built = SplitBuilder(source, schema, division, context.split_version)
        columns = built.stored.columns
        train = SplitRows(division.train, file.notation, built.targets("train", division.train))
        sample = _sample(typed_columns(division.train, columns, file.notation))
        outliers = outlier_warnings(built, division.train)
    notes = found.lines(schema, spec.targets) + source.notes()
    splits, held, parts, placement = built.splits, built.held_rows, file.parts, division.placement
    for name in HELD_BACK:
        path = getattr(spec, name)
        if isinstance(path, str):
            other, remarks = _read_split(spec, path, schema, name)
            splits |= other.splits
            notes += remarks + [f"{Path(path).name}, {line}" for line in splits[name].warnings]
            held += other.held_rows
            parts += other.source.file.parts
            if name == "validation" or context.inherited is not None:
                # `find_leaks` compares these rows with this run's own.
                placement.check_given_split(name, row_keys(other.source, columns), with_own=False)
    splits = {name: splits[name] for name in ("train", *HELD_BACK) if name in splits}
    warnings = outliers + find_leaks(spec, columns, train, held)
    data = Data(schema, splits, _fingerprint(parts), sample, spec.path, notes, warnings=warnings)
    return placement.recorded_in(data)


def _fit(
    source: LabelledRows,
    division: Division,
    features: list[str],
    context: DataContext,
    notes: ColumnNotes,
) -> tuple[Schema, ColumnNotes]:
    """Fits the schema, and fits it again if rows then move to another split.

    Copies are found by the columns that the model reads, which only the first fit shows.
    """
    second_notes = ColumnNotes(dict(notes.ignored))
    first = _fit_schema(source, division, features, context, notes)
    if not division.move_rows(Preprocessing.of(first).columns, context):
        return first, notes
    second = _fit_schema(source, division, features, context, second_notes)
    if _readings(second) == _readings(first):
        return second, second_notes
    # A resume finds the copies by the stored columns, so they must be those that were used here.
    kept = dataclasses.replace(context, schema=first)
    return _fit_schema(source, division, features, kept, notes), notes


def _feature_names(
    spec: TableOptions, file: TableFile, known: Schema | None, notes: ColumnNotes
) -> list[str]:
    """Checks the columns that the options name, and returns those that may become inputs."""
    kinds, names = spec.chosen_kinds(), list(filter(None, file.names))
    roles = {key: [getattr(spec, key)] for key in ("weight", "group", "time") if getattr(spec, key)}
    # A later file need not have the columns that the first one left out.
    optional = {} if known else {"exclude": spec.exclude, "columns": list(kinds)}
    for key, used in ({"target": spec.targets} | roles | optional).items():
        if absent := [name for name in used if name not in names]:
            hint = suggest(absent[0], names)
            raise UserError(f"data.{key}: '{file.path}' has no column '{absent[0]}'. {hint}")
        if key in roles and used[0] in spec.targets:
            raise UserError(f"data.{key}: '{used[0]}' is the target. Name another column.")
    excluded = [*spec.exclude, *(name for name, kind in kinds.items() if kind == "ignore")]
    reserved = dict.fromkeys(excluded, "excluded")
    reserved |= {roles[key][0]: f"the {key}" for key in ("weight", "group") if key in roles}
    if known:
        features = [column.name for column in Preprocessing.of(known).columns]
        if taken := [name for name in features if name in (*spec.targets, *reserved)]:
            raise UserError(
                f"The trained model reads '{taken[0]}', so it cannot be the target, the weight or "
                "the group, or be excluded. Train a new model, without model.init_from."
            )
        return features
    names = [name for name in names if name not in spec.targets]
    notes.ignored |= {f"column {n}": "no name" for n, name in enumerate(file.names, 1) if not name}
    notes.ignored |= {name: reserved[name] for name in names if name in reserved}
    return [name for name in names if name not in reserved]


def _fit_schema(
    source: LabelledRows,
    division: Division,
    features: list[str],
    context: DataContext,
    notes: ColumnNotes,
) -> Schema:
    outliers = []
    if task_type(division.task).predicts_amounts:
        outliers = find_target_outliers(division.train, source.targets)
    outputs = _fit_targets(source, division, clip_targets(division.train, outliers))
    if context.schema:
        inputs = context.schema.model_dump(exclude=set(TARGET_FIELDS))
    else:
        train, reads_text = division.train.select(features), bool(context.preprocessing.tokenizer)
        inputs = _fit_inputs(source, train, notes, reads_text)
    about_targets = {"target_unit": source.targets[0].column.unit, "wild_targets": outliers}
    stored = Preprocessing.model_validate(inputs["preprocessing"] | about_targets)
    inputs["preprocessing"] = stored.model_dump(mode="json", exclude_defaults=True)
    tokenizer = context.preprocessing.tokenizer
    if tokenizer and stored.notation.version > 1:
        cleaning = with_cleaning(tokenizer, WHITESPACE, stored.notation.missing)
        inputs["files"] = {TOKENIZER_FILE: cleaning}
    return context.with_files(Schema(**inputs, **outputs))


def _fit_inputs(
    source: LabelledRows, train: pa.Table, notes: ColumnNotes, reads_text: bool
) -> dict[str, Any]:
    """Returns the input fields of a Schema."""
    file = source.file
    columns = fit_columns(train, source.head, source.spec, file.notation, notes, reads_text)
    if not columns:
        reasons = ", ".join(f"'{name}' ({reason})" for name, reason in notes.ignored.items())
        fix = "Add one, or keep one with +data.columns.NAME=number or category."
        if "free text" in reasons:
            fix += " Free text needs a model that reads it, such as model=huggingface."
        raise UserError(
            f"'{file.path}' has no feature column to learn from. "
            + (f"Ignored: {reasons}. {fix}" if reasons else "It holds only the target.")
        )
    width = sum(column.width for column in columns)
    if width > MAX_INPUTS:
        raise UserError(
            f"The columns make {width:,} inputs, and the limit is {MAX_INPUTS:,}. "
            "Leave some out with data.exclude."
        )
    notation = file.notation
    if notation.decimal == "unclear":
        notation = notation.model_copy(update={"decimal": None})
    stored = Preprocessing(columns=tuple(columns), notation=notation)
    return {
        "form": "table",
        "input_shape": (width,),
        "named_inputs": bool(stored.texts),
        "categories": tuple(len(column.values) + 1 for column in columns if column.embedded),
        "preprocessing": stored.model_dump(),
    }


def _fit_targets(source: LabelledRows, division: Division, train: pa.Table) -> dict[str, Any]:
    """Returns a Schema's target fields. Classes come from all rows, and scales from training."""
    names, values = source.spec.targets, division.targets
    if not task_type(division.task).has_classes:
        values, which = distinct_targets(train, names)
        values = values[which]
    elif values.ndim == 1 and len(values) > max(MOST_INFERRED_CLASSES, source.count / 2):
        is_text = values.dtype.kind == "U"
        fix = kind_override(names[0], "number") if is_text else "data.task=regression"
        raise UserError(
            f"data.target: '{names[0]}' has {len(values):,} different values in {source.count:,} "
            f"rows, too many for classes. Name another column or, if it holds amounts, set {fix}."
        )
    return fit_targets(values, division.task) | {"target_names": names if len(names) > 1 else ()}


def _readings(schema: Schema) -> list[dict[str, object]]:
    """Returns the settings that decide how each column's cells are parsed."""
    return [c.model_dump(include=READING - {"low"}) for c in Preprocessing.of(schema).columns]


def _read_split(
    spec: TableOptions, path: str, schema: Schema, name: str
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


def _in_memory(spec: TableOptions) -> TableOptions:
    if spec.stream:
        raise UserError("data.stream: a table with text is kept in memory. Leave data.stream out.")
    return spec.model_copy(update={"stream": False})


def _notation(spec: TableOptions, known: Schema | None, version: int = 1) -> Notation:
    """A schema brings its own version. A stored sweep gives one, so that all its trials agree."""
    fresh = Notation(missing=MISSING_MARKS, version=version)
    usual = Preprocessing.of(known).notation if known else fresh
    marks = dict.fromkeys(["", *(mark for mark in usual.missing if mark not in spec.not_missing)])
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
        version=usual.version,
    )


def _sample(rows: pa.Table) -> pa.Table:
    """Picks rows that show each column's first gap, and then rows from all over the table."""
    gaps = (np.flatnonzero(cells.is_null(nan_is_null=True))[:1] for cells in rows.columns)
    spread = np.linspace(0, len(rows) - 1, SAMPLE_ROWS).astype(int)
    picked = dict.fromkeys([*np.concatenate(list(gaps))[: SAMPLE_ROWS // 4], *spread])
    return rows.take(list(picked)[:SAMPLE_ROWS]).combine_chunks()


def _fingerprint(parts: list[TableFile]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        with part.path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
