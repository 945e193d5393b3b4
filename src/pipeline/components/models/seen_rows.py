"""Finds the rows that a stored run trained on, from its record or by splitting its data again."""

import hashlib
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike

from pipeline.components.data.arrays.specs import ArrayDataSpec
from pipeline.components.data.copies import VALIDATION, KeyedRows, with_ancestors
from pipeline.components.data.images.specs import ImageOptions
from pipeline.components.data.partition import HELD_BACK, CrossValidated, fractions
from pipeline.components.data.table.options import TableOptions
from pipeline.components.data.text.specs import TextData
from pipeline.core.errors import UserError
from pipeline.core.files import replacing
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Data, DataContext, DataSpec, RowSplits, Schema
from pipeline.store.folder import RunFolder
from pipeline.store.inputs import ROWS_FILE
from pipeline.store.lineage import parent_path, trained_by
from pipeline.store.tensors import read_sample

KEYED_DATA = (TableOptions, ArrayDataSpec, ImageOptions)
"""The kinds of data that know each row by a hash."""
UNRECORDED = -1
"""One row with this split stands for those of an ancestor that left no record."""
FEWEST_SAMPLE_ROWS = 32
MOST_SIZES = 25
_DIVIDING_KEYS = ("split_seed", "validation", "test", "folds", "fold", "group", "time")
_LINE_FORMATS = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".data")


def write_row_splits(folder: RunFolder, config: Config, data: Data) -> None:
    """Stores each row's split, and the parent runs' too, since those may be deleted."""
    if data.row_splits is None:
        return
    arrays = data.row_splits._asdict()
    others = {"inherited_": data.inherited, "validated_": _given_validation(config, data)}
    for prefix, rows in others.items():
        if rows is not None:
            arrays |= {prefix + name: value for name, value in rows._asdict().items()}
    with replacing(folder.path / ROWS_FILE) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)


def _given_validation(config: Config, data: Data) -> RowSplits:
    """Returns the rows from outside the main data that choose the weights, or chose a parent's."""
    own = [data.validation_keys]
    chooser = config.eval.get(config.objective.partition("/")[0])
    is_keyed = isinstance(config.data, KEYED_DATA)
    path = chooser.path if chooser else None
    if path and is_keyed:
        own.append(read_keyed_rows(config.data, data.schema, path).keys.keys)
    parts = [_as_validation(each) for each in own if each is not None] or [_as_validation([])]
    source, stored_in = config.model.init_from, config.lineage.stored_in
    if source and (parent := RunFolder(stored_in) if stored_in else trained_by(source)):
        parts.append(validation_behind(parent))
    keys = np.concatenate([part.keys for part in parts])
    rows = RowSplits(keys, np.concatenate([part.splits for part in parts]))
    is_given = isinstance(config.data.validation, str) and data.validation_keys is None
    return _marked(rows, has_gap=not is_keyed and bool(path or is_given))


def _as_validation(keys: ArrayLike) -> RowSplits:
    keys = np.asarray(keys, np.uint64)
    return RowSplits(keys, np.full(len(keys), VALIDATION, np.int8))


def validation_behind(run: RunFolder) -> RowSplits:
    """Returns the validation rows of a run and its parents that were not cut from their data."""
    has_record = (run.path / ROWS_FILE).is_file()
    if has_record and (recorded := read_row_splits(run, "validated_")):
        return recorded
    # Earlier releases did not record them, so all that is known is whether there were any.
    settings, result = run.read_settings(), run.read_result()
    chooser = settings.get("eval", {}).get(settings.get("objective", "").partition("/")[0], {})
    own = read_row_splits(run) if has_record else None
    has_given = (
        bool(chooser.get("path"))
        or isinstance(settings.get("data", {}).get("validation"), str)
        or (own is not None and "validation" in result.metrics and VALIDATION not in own.splits)
    )
    parent = _earlier_parent(run)
    return _marked(validation_behind(parent) if parent else _as_validation([]), has_given)


def read_keyed_rows(spec: DataSpec, schema: Schema, path: str | None, part: str = "") -> KeyedRows:
    """Reads a file, or else the spec's main rows or the fixed split `part`, without dividing."""
    if isinstance(spec, TableOptions):
        from pipeline.components.data.table import load as table

        if part:
            raise UserError(f"'{spec.path}' has no {part} rows.")
        return table.read_keyed_rows(spec, path or spec.path, schema)
    if isinstance(spec, ImageOptions):
        from pipeline.components.data.images import load as images

        return images.read_keyed_rows(spec, path, part, schema)
    from pipeline.components.data.arrays import load as arrays

    assert isinstance(spec, ArrayDataSpec)
    return arrays.read_keyed_rows(spec, path, part, schema)


def read_row_splits(folder: RunFolder, prefix: str = "") -> RowSplits | None:
    """Returns the splits of the run's own rows, or its parents' with the prefix `inherited_`."""
    try:
        with np.load(folder.path / ROWS_FILE) as arrays:
            if f"{prefix}keys" not in arrays:
                return None
            return RowSplits(arrays[f"{prefix}keys"], arrays[f"{prefix}splits"])
    except FileNotFoundError:
        raise UserError(f"{folder} has no {ROWS_FILE}. Copy the whole folder.") from None


def rows_behind(run: RunFolder, spec: DataSpec) -> tuple[RowSplits | None, list[str]]:
    """Returns the row splits of a run and its parents, and a warning for each that is unknown.

    `spec` is the new data, which may still hold an earlier run's data.
    """
    result, warnings = run.read_result(), []
    if (run.path / ROWS_FILE).is_file():
        own = read_row_splits(run)
        if own is not None and result.split_version > 1:
            inherited = read_row_splits(run, "inherited_")
            has_gap = result.parent is not None and inherited is None
            return _marked(with_ancestors(own, inherited), has_gap), []
    else:
        own = _split_again(run, spec)
    if own is None:
        warnings.append(
            f"possible leak: {run} kept no record of its rows, and they cannot be worked out from "
            "its data. If this data holds rows that it trained on, name rows that it never saw "
            "in data.validation and data.test."
        )
    parent = _earlier_parent(run)
    inherited, more = rows_behind(parent, spec) if parent else (None, [])
    rows = inherited if own is None else with_ancestors(own, inherited)
    has_gap = own is None or (parent_path(run) is not None and inherited is None)
    return rows and _marked(rows, has_gap), warnings + more


def _marked(rows: RowSplits, has_gap: bool) -> RowSplits:
    if not has_gap:
        return rows
    keys, splits = np.append(rows.keys, np.uint64(0)), np.append(rows.splits, np.int8(UNRECORDED))
    return RowSplits(keys, splits)


def seen_rows(run: RunFolder, config: Config) -> str | None:
    """Returns a warning if the config splits the run's data in another way than the run did."""
    theirs, ours = run.read_settings().get("data", {}), config.data.model_dump(mode="json")
    if not ours.get("folds") and all(isinstance(ours[k], str) or not ours[k] for k in HELD_BACK):
        return None
    for key in _DIVIDING_KEYS:
        # Held-out rows from a file of their own were never training rows.
        is_file = key in HELD_BACK and isinstance(ours[key], str)
        if key in theirs and key in ours and theirs[key] != ours[key] and not is_file:
            had = "null" if theirs[key] is None else theirs[key]
            return (
                f"possible leak: {run} had data.{key}={had}, so it may have trained on rows that "
                "are now held out."
            )
    return None


def _earlier_parent(run: RunFolder) -> RunFolder | None:
    """Returns the parent run, or None if it is gone or a later run has taken its folder."""
    path = parent_path(run)
    with suppress(UserError):
        parent = trained_by(str(path)) if path and path.exists() else None
        if parent and parent.read_result().started_at < run.read_result().started_at:
            return parent
    return None


def _split_again(run: RunFolder, spec: DataSpec) -> RowSplits | None:
    """Looks for the run's data, and divides it as the run did."""
    result = run.read_result()
    try:
        theirs = run.read_config().data
    except UserError:  # Its plugins may be gone.
        return None
    if not isinstance(theirs, CrossValidated | TextData) or (
        result.parent and result.split_version > 1
    ):
        return None
    context = DataContext(run.read_schema(), split_version=result.split_version)
    likely = None
    with TemporaryDirectory() as scratch:
        for candidate in _candidates(run, theirs, spec, Path(scratch)):
            with suppress(UserError, OSError):
                data = candidate.load(context)
                if data.fingerprint == result.data_fingerprint:
                    return data.row_splits
                if _has_sample_of(run, data):  # A file that was saved again has other bytes.
                    likely = data.row_splits
    return likely


def _has_sample_of(run: RunFolder, data: Data) -> bool:
    """Returns whether the data has the run's sample rows, which another split would not."""
    stored = read_sample(run)
    if type(stored) is not type(data.sample) or len(stored) < FEWEST_SAMPLE_ROWS:
        return False
    if isinstance(stored, np.ndarray):
        return np.array_equal(stored, data.sample)
    return repr(stored.to_pydict()) == repr(data.sample.to_pydict())  # NaNs are equal as text.


def _candidates(
    run: RunFolder, theirs: DataSpec, ours: DataSpec, scratch: Path
) -> Iterator[DataSpec]:
    """Yields specs that may load the run's data: at its old or new place, whole or cut back."""
    if not getattr(theirs, "path", None):
        yield theirs
        return
    places = dict.fromkeys(getattr(spec, "path", None) for spec in (theirs, ours))
    from pipeline.components.data.table.reader import PARQUET_SUFFIXES  # It imports Arrow.

    for number, place in enumerate(map(Path, filter(None, places))):
        yield theirs.model_copy(update={"path": str(place)})
        earlier = scratch / f"{number}{place.suffix}"
        if place.is_dir():
            _link_older_files(place, earlier, run.read_result().started_at)
        elif place.is_file() and place.suffix.lower() in _LINE_FORMATS:
            _copy_first_lines(place, earlier, theirs, run.read_result().data_fingerprint)
        elif place.is_file() and place.suffix.lower() in (".npz", *PARQUET_SUFFIXES):
            for rows in _possible_sizes(run, theirs):
                if _copy_first_rows(place, earlier, rows):
                    yield theirs.model_copy(update={"path": str(earlier)})
            continue
        if earlier.exists():
            yield theirs.model_copy(update={"path": str(earlier)})


def _possible_sizes(run: RunFolder, spec: DataSpec) -> list[int]:
    """Returns the row counts that give held-out splits of the sizes that the run scored."""
    scores = run.read_result().metrics
    held = [(scores.get(name, {}).get("rows"), share) for name, share in fractions(spec).items()]
    ranges = [
        range(math.ceil((rows - 0.5) / share), math.floor((rows + 0.5) / share) + 1)
        for rows, share in held
        if rows
    ]
    return list(ranges[-1])[:MOST_SIZES] if ranges else []


def _copy_first_rows(file: Path, target: Path, rows: int) -> bool:
    """Returns False if the file cannot be read, or has no more than that many rows."""
    with suppress(OSError, ValueError, BadZipFile):
        if file.suffix.lower() == ".npz":
            with np.load(file) as archive:
                arrays = {name: np.atleast_1d(values) for name, values in archive.items()}
            with target.open("wb") as copy:
                first: dict[str, Any] = {name: values[:rows] for name, values in arrays.items()}
                np.savez(copy, **first)
            return any(len(values) > rows for values in arrays.values())
        import pyarrow.parquet

        table = pyarrow.parquet.read_table(file)
        pyarrow.parquet.write_table(table[:rows], target)
        return len(table) > rows
    return False


def _link_older_files(folder: Path, target: Path, moment: float) -> None:
    """Links the files that are older than the run. The caller checks their fingerprint."""
    for parent, _, names in os.walk(folder, followlinks=True):
        for file in (Path(parent, name) for name in names):
            if file.is_file() and file.stat().st_mtime <= moment:
                link = target / file.relative_to(folder)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.absolute())


def _copy_first_lines(file: Path, target: Path, spec: DataSpec, fingerprint: str) -> None:
    """Copies the start of the file, if some number of its lines gives the table's fingerprint."""
    others = b""
    for name in HELD_BACK:
        path = getattr(spec, name)
        if isinstance(path, str) and Path(path).is_file():
            with Path(path).open("rb") as held_out:
                others += hashlib.file_digest(held_out, "sha256").digest()
    digest, length = hashlib.sha256(), 0
    with file.open("rb") as lines:
        for line in lines:
            text = line.rstrip(b"\r\n")
            for piece in (text, line[len(text) :]):  # The last line may have had no line break.
                digest.update(piece)
                length += len(piece)
                if hashlib.sha256(digest.digest() + others).hexdigest() == fingerprint:
                    shutil.copyfile(file, target)
                    os.truncate(target, length)
                    return
