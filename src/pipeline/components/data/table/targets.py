"""Reads a table's targets and weights, and drops the rows that cannot be trained on.

A label keeps its spelling, so that predictions come back as the labels were written.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.components.data.table.cells import (
    TIME_OF_DAY,
    BadCell,
    DistinctCells,
    Floats,
    matches,
    read_values,
)
from pipeline.components.data.table.columns import Column, Notation, Preprocessing
from pipeline.components.data.table.fit import (
    ANY_NUMBER,
    infer_column,
    infer_number,
    without_outliers,
)
from pipeline.components.data.table.formats import TableFile
from pipeline.components.data.table.layout import HEADER_SEARCH_ROWS
from pipeline.components.data.table.options import TableOptions
from pipeline.components.data.table.summary_rows import find_summary_rows
from pipeline.components.tasks import task_type
from pipeline.components.tasks.classification import MOST_INFERRED_CLASSES
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Schema

_YES, _NO = "true|t|yes|y|1", "false|f|no|n|0"
_INT64_DIGITS = r"^-?([1-8]\d{18}|9[01]\d{17}|[1-9]\d{0,17}|0)$"
# Past either limit a table streams, which changes its split. So that a resumed run decides the
# same, neither depends on the machine or on which columns are read.
MEMORY_CELLS = 10_000_000
MEMORY_FILE_BYTES = 2**28
MOST_SOUGHT_LABELS = 1000
LABEL_SAMPLE_ROWS = 1_000_000


class Target:
    """One target column. Its cells become `kind`: float64, int64, booleans or text."""

    def __init__(
        self,
        name: str,
        cells: pa.ChunkedArray,
        spec: TableOptions,
        notation: Notation,
        known: Schema | None,
    ) -> None:
        """`cells` are the first rows. With `known`, the column is read as its labels were."""
        if pa.types.is_nested(cells.type):
            raise UserError(
                f"data.target: '{name}' holds lists. Give each target a column of its own, and "
                "name them all, as in 'data.target=[a,b]'."
            )
        # "None" is a gap to pandas, but among labels it is more often a class.
        self._missing = [m for m in notation.missing if m != "None" or m in spec.missing]
        self._notation, self._chosen = notation, spec.chosen_kinds().get(name)
        self._is_one_of_several = len(spec.targets) > 1
        self.column = Column(name=name, kind="number", lenient=self._chosen == "number")
        self.kind = pa.float64()
        if self._is_one_of_several:
            self._inspect_one_of_several(cells)
        elif known:
            self._follow(known)
        else:
            self._inspect(cells, spec.task)

    def read(self, cells: pa.ChunkedArray) -> pa.Array:
        """Parses the cells. The result is null where a row has no target."""
        if self.kind == pa.float64():
            return pa.array(read_values(cells, self.column, self._notation), from_pandas=True)
        distinct = DistinctCells.of(cells, self._missing)
        labels = distinct.categories()
        if self.kind == pa.string():
            place = pc.index_in(labels, self._spellings.categories())
            labels = pc.coalesce(self._spellings.text.take(place), labels)
            return pc.if_else(pc.equal(labels, ""), None, labels).take(distinct.indices)
        is_flag = self.kind == pa.bool_()
        pattern = f"(?i)^({_YES}|{_NO})$" if is_flag else _INT64_DIGITS
        odd = distinct.filled & ~matches(labels, pattern)
        if odd.any():
            problem = "neither true nor false" if is_flag else "not a whole number like the others"
            raise BadCell(
                self.column.name, distinct.text[odd.argmax()].as_py(), f"which is {problem}."
            )
        labels = pc.if_else(distinct.filled, labels, None)
        if is_flag:
            labels = pc.match_substring_regex(labels, f"(?i)^({_YES})$")
        return labels.cast(self.kind).take(distinct.indices)

    def _follow(self, schema: Schema) -> None:
        labels: Sequence[Any] = schema.labels or [0.0]
        if isinstance(labels[0], str):
            self.kind = pa.string()
            self._spellings = DistinctCells.of(pa.chunked_array([labels]), ())
        elif isinstance(labels[0], bool):
            self.kind = pa.bool_()
        elif any(float(label) != label for label in labels):
            self.kind = pa.int64()
        else:
            unit = Preprocessing.of(schema).target_unit
            self.column = self.column.model_copy(update={"unit": unit})

    def _inspect(self, cells: pa.ChunkedArray, task: str | None) -> None:
        number = infer_number(self.column.name, cells, self._notation, self._chosen)
        wants_amounts = bool(task and task_type(task).predicts_amounts)
        if number and (self._chosen or wants_amounts or pa.types.is_floating(cells.type)):
            self.column = number
            return
        distinct = DistinctCells.of(cells, self._missing)
        labels = distinct.categories().filter(distinct.filled)
        if wants_amounts and len(labels):
            cell = labels[matches(labels, ANY_NUMBER).argmin()].as_py()
            raise BadCell(self.column.name, cell, f"but data.task={task} needs a number.")
        are_classes = bool(task) or len(labels) <= MOST_INFERRED_CLASSES
        is_long = are_classes and matches(labels, r"^[+-]?\d{16,}$").any()
        if is_long and matches(labels, _INT64_DIGITS).all():
            self.kind = pa.int64()
        elif number and not is_long and _round_trip_as_numbers(labels, are_classes, bool(task)):
            self.column = number
        elif matches(labels, "^(true|false)$").all():
            self.kind = pa.bool_()
        else:
            # 2.0 and 2 are one label, spelled as it first was.
            self.kind, self._spellings = pa.string(), distinct.composed()

    def _inspect_one_of_several(self, cells: pa.ChunkedArray) -> None:
        distinct = DistinctCells.of(cells, self._missing)
        labels = distinct.categories().filter(distinct.filled)
        is_flag = matches(labels, f"(?i)^({_YES}|{_NO})$")
        if is_flag.all() and not matches(labels, "^[01]$").all():
            self.kind = pa.bool_()
        elif number := infer_number(self.column.name, cells, self._notation, self._chosen):
            self.column = number
        elif len(labels):
            cell = labels[(is_flag | matches(labels, ANY_NUMBER)).argmin()].as_py()
            raise BadCell(
                self.column.name,
                cell,
                "but several targets must all be numbers, or all be yes or no (1 or 0, true or "
                "false). Train a model for each column of classes.",
            )


def _round_trip_as_numbers(labels: pa.Array, are_classes: bool, was_asked: bool) -> bool:
    """Returns whether the labels keep their spelling as numbers, which 007 and 3.10 do not."""
    if are_classes and matches(labels, r"^[+-]?0\d+$").any():
        return False
    if not was_asked or matches(labels, r"^[+-]?\d+$").all():
        return True
    # `categories` has turned 3.0 into 3, so the comparison drops a trailing .0 too.
    text = [label.replace(",", ".") for label in labels.to_pylist()]
    is_plain = matches(labels, r"^-?\d+([.,]\d+)?(e[-+]\d+)?$").all()
    return bool(is_plain) and all(repr(float(t)).removesuffix(".0") == t for t in text)


def find_target_outliers(rows: pa.Table, targets: Sequence[Target]) -> list[Column]:
    """Returns each target column that has outliers, with the range of its other values."""
    found = []
    for target in targets:
        ordinary = without_outliers(np.asarray(rows[target.column.name], np.float64))
        if len(ordinary) < len(rows):
            limits = {"low": float(ordinary.min()), "high": float(ordinary.max())}
            found.append(target.column.model_copy(update=limits))
    return found


def clip_targets(rows: pa.Table, columns: Sequence[Column]) -> pa.Table:
    """Clips the outliers in training rows. A held-out row is scored against its true target."""
    for column in columns:
        if column.name in rows.column_names:
            clipped = column.clip_outliers(np.asarray(rows[column.name], np.float64))
            rows = _replace(rows, column.name, pa.array(clipped))
    return rows


def distinct_targets(rows: pa.Table, names: Sequence[str]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the distinct targets, and each row's index into them.

    Several target columns are returned whole, as [rows, columns].
    """
    if len(names) > 1:
        values = np.stack([np.asarray(rows[name], np.float64) for name in names], axis=1)
        are_flags = ((values == 0) | (values == 1)).all()
        return values.astype(bool) if are_flags else values, np.arange(len(rows))
    encoded = pc.dictionary_encode(rows[names[0]]).combine_chunks()
    values = np.asarray(encoded.dictionary)
    return values.astype(str) if values.dtype == object else values, encoded.indices.to_numpy()


class LabelledRows:
    """The usable rows of a file: raw feature columns, with the targets and the weight parsed."""

    def __init__(
        self, spec: TableOptions, file: TableFile, features: Sequence[str], known: Schema | None
    ) -> None:
        """With `known`, the target is read as that schema's labels are."""
        self.spec, self.file = spec, file
        roles = filter(None, [*spec.targets, spec.weight, spec.group, spec.time])
        self.names = list(dict.fromkeys([*features, *roles]))
        self.skipped: Counter[str] = Counter()
        self.count = 0
        for part in file.parts if file.notation.version > 1 else ():
            with part.explaining():
                part.summary_rows = find_summary_rows(part)
        head, is_whole = self._head()
        self.head = head.take(np.arange(min(len(head), HEADER_SEARCH_ROWS)))
        """The file's first rows, with those that are skipped. A slice would hold on to them all."""
        self.targets: list[Target] = []
        for name in spec.targets:
            cells = head[name] if is_whole or known else self._labels(head[name], name)
            self.targets.append(Target(name, cells, spec, file.notation, known))
        self.time = self._time_column(spec.time, head[spec.time]) if spec.time else None
        self.whole = next(self._usable([head])) if is_whole else None
        """All the rows, or None if they have to stream."""
        if self.whole is not None:
            self._check_count()

    def chunks(self) -> Iterator[pa.Table]:
        """Makes one pass over the rows."""
        if self.whole is not None:
            yield self.whole
            return
        yield from filter(len, self._usable(self.file.chunks(self.names)))
        self._check_count()

    def times(self, rows: pa.Table) -> Floats | None:
        if self.time is None:
            return None
        return read_values(rows[self.time.name], self.time, self.file.notation)

    def _head(self) -> tuple[pa.Table, bool]:
        """Returns the first rows, and whether they are the whole table."""
        large = sum(part.path.stat().st_size for part in self.file.parts) > MEMORY_FILE_BYTES
        held, cells = [], 0
        for chunk in self.file.chunks(self.names):
            held.append(chunk)
            cells += len(chunk) * len(self.file.raw_names)
            if self.spec.stream or (self.spec.stream is None and (large or cells > MEMORY_CELLS)):
                return pa.concat_tables(held), False
        if not held:
            raise UserError(f"'{self.file.path}' has a header but no rows.")
        return pa.concat_tables(held), True

    def _labels(self, head: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
        """Collects the labels of a whole streamed file, whose first rows may show only a few."""
        is_text = head.type in (pa.string(), pa.large_string())
        if not is_text or len(head.unique()) > MOST_SOUGHT_LABELS:
            return head
        counts: Counter[str | None] = Counter()
        for rows in self.file.chunks([name]):
            counts.update({v["values"]: v["counts"] for v in rows[name].value_counts().to_pylist()})
            if len(counts) > MOST_SOUGHT_LABELS:
                break
        # The labels keep their shares, which tell stray cells among numbers from text labels.
        scale = min(1, LABEL_SAMPLE_ROWS / counts.total())
        repeats = [math.ceil(count * scale) for count in counts.values()]
        labels = pa.array(list(counts), head.type)
        return pa.chunked_array([labels.take(np.repeat(np.arange(len(labels)), repeats))])

    def _time_column(self, name: str, cells: pa.ChunkedArray) -> Column:
        chosen = self.spec.chosen_kinds().get(name)
        chosen = chosen if chosen in ("number", "date") else None
        column = infer_column(name, cells, self.file.notation, chosen)
        if column.is_scaled and column.date_format != TIME_OF_DAY:
            return column
        raise UserError(
            f"data.time: '{name}' holds neither dates nor numbers, but cells such as "
            f"{cells.drop_null()[0].as_py()!r}. If those are dates, describe them in "
            "data.date_format, such as %Y-%m."
        )

    def _usable(self, chunks: Iterable[pa.Table]) -> Iterator[pa.Table]:
        self.skipped.clear()
        self.count = 0
        for rows in chunks:
            self._refuse_repeated_header(rows)
            has_targets = np.ones(len(rows), bool)
            for target in self.targets:
                cells = target.read(rows[target.column.name])
                has_targets &= np.asarray(cells.is_valid())
                rows = _replace(rows, target.column.name, cells)
            lacks = "with no target" if len(self.targets) == 1 else "with a target missing"
            needs = {lacks: has_targets}
            times = self.times(rows)
            if times is not None:
                needs["with no time"] = ~np.isnan(times)
            if name := self.spec.weight:
                column = Column(name=name, kind="number", lenient=name in self.spec.chosen_kinds())
                values = read_values(rows[name], column, self.file.notation)
                weights = np.where(values < np.finfo(np.float32).max, values.clip(0), 0)
                weights = weights.astype(np.float32)
                needs["whose weight is not positive and finite"] = weights > 0
                rows = _replace(rows, name, pa.array(weights))
            keep = np.ones(len(rows), bool)
            for why, is_met in needs.items():
                self.skipped[why] += int((keep & ~is_met).sum())
                keep &= is_met
            self.count += int(keep.sum())
            yield rows if keep.all() else rows.filter(keep)

    def _refuse_repeated_header(self, rows: pa.Table) -> None:
        """Joined files and printed reports repeat their header. Names such as 0, 1 may be data."""
        header = dict(zip(self.file.names, map(str.strip, self.file.raw_names), strict=True))
        is_text = set(rows.schema.types) == {pa.string()}
        if self.file.notation.version > 1 and is_text and not "".join(self.names).isdigit():
            for name in [*self.spec.targets, *self.names]:
                cells = pc.utf8_trim_whitespace(rows[name])
                rows = rows.filter(pc.equal(cells, header.get(name, name)))
                if not len(rows):
                    return
            raise UserError(f"'{self.file.path}' repeats its header in a row. Delete that row.")

    def _check_count(self) -> None:
        if not self.count:
            raise UserError(f"No row of '{self.file.path}' is left. {' '.join(self.notes())}")

    def notes(self) -> list[str]:
        notes = [
            f"Skipped {count:,} {'row' if count == 1 else 'rows'} of {self.file.path.name} {why}."
            for why, count in self.skipped.items()
            if count
        ]
        parts = self.file.parts
        notes += [
            f"Skipped data row {row + 1:,} of {part.path.name}, which holds the {kind} of the "
            "rows above."
            for part in parts
            for row, kind in part.summary_rows.items()
        ]
        if len(parts) > 1:
            names = f"{parts[0].path.name} to {parts[-1].path.name}"
            notes.insert(0, f"Read {len(parts):,} files as one table: {names}.")
        return notes


def _replace(rows: pa.Table, name: str, cells: pa.Array) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), name, cells)
