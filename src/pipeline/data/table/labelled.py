"""The rows of a file that have a target and a usable weight."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.data.table.cells import BadCell, Distinct, matches, read_values
from pipeline.data.table.columns import Column, Preprocessing
from pipeline.data.table.formats import TableFile
from pipeline.data.table.infer import ANY_NUMBER, infer_number
from pipeline.data.table.specs import Table
from pipeline.errors import UserError
from pipeline.plugin.schema import Schema
from pipeline.tasks import task_type
from pipeline.tasks.classification import MOST_INFERRED_CLASSES

# Past either limit a table streams, which changes its split. So that a resumed run decides the
# same, neither depends on the machine or on which columns are read.
MEMORY_CELLS = 10_000_000
MEMORY_FILE_BYTES = 2**28


class LabelledRows:
    """Raw feature columns, with the target as float64, text or booleans and the weight read."""

    def __init__(
        self, spec: Table, file: TableFile, features: Sequence[str], known: Schema | None
    ) -> None:
        """With `known`, the target is read as that schema's labels are."""
        self.spec, self.file = spec, file
        self.names = [*features, spec.target, *filter(None, [spec.weight])]
        self.skipped: Counter[str] = Counter()
        self.count = 0
        # "None" is a gap to pandas, but among labels it is more often a class.
        marks = [mark for mark in file.notation.missing if mark != "None" or mark in spec.missing]
        self.label_notation = file.notation.model_copy(update={"missing": tuple(marks)})
        head, is_whole = self._head()
        targets = head[spec.target]
        if pa.types.is_nested(targets.type):
            raise UserError(f"data.target: '{spec.target}' holds lists, not one value for a row.")
        self.target, self.is_flag = self._like(known) if known else self._inspect(targets)
        self.whole = next(self._usable([head])) if is_whole else None
        """All the rows, or None if they have to stream."""
        if self.whole is not None:
            self._check_count()

    def chunks(self) -> Iterator[pa.Table]:
        """A pass over the file."""
        yield from filter(len, self._usable(self.file.chunks(self.names)))
        self._check_count()

    def _head(self) -> tuple[pa.Table, bool]:
        large = sum(path.stat().st_size for path in self.file.paths) > MEMORY_FILE_BYTES
        held, cells = [], 0
        for chunk in self.file.chunks(self.names):
            held.append(chunk)
            cells += len(chunk) * len(self.file.raw_names)
            if self.spec.stream or (self.spec.stream is None and (large or cells > MEMORY_CELLS)):
                return pa.concat_tables(held), False
        if not held:
            raise UserError(f"'{self.file.path}' has a header but no rows.")
        return pa.concat_tables(held), True

    def _like(self, schema: Schema) -> tuple[Column, bool]:
        name, label = self.spec.target, schema.labels[0] if schema.labels else 0.0
        lenient = self.spec.chosen_kinds().get(name) == "number"
        if isinstance(label, str | bool):
            return Column(name=name, kind="category"), isinstance(label, bool)
        unit = Preprocessing.of(schema).target_unit
        return Column(name=name, kind="number", unit=unit, lenient=lenient), False

    def _inspect(self, cells: pa.ChunkedArray) -> tuple[Column, bool]:
        name, task = self.spec.target, self.spec.task
        wants_amounts = task and task_type(task).predicts_amounts
        chosen = self.spec.chosen_kinds().get(name)
        column = infer_number(name, cells, self.file.notation, chosen)
        is_typed = pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)
        if column and (chosen or is_typed or wants_amounts):
            return column, False
        distinct = Distinct.of(cells, self.label_notation.missing)
        labels = distinct.categories().filter(distinct.filled)
        is_number = matches(labels, ANY_NUMBER)
        are_codes = matches(labels, r"^0\d+$").any()  # As numbers, 007 would come back as 7.
        if task:
            stay_text = are_codes or not is_number.all()
        else:
            stay_text = are_codes and len(labels) <= MOST_INFERRED_CLASSES
        if column and not stay_text:
            return column, False
        if wants_amounts and len(labels):
            cell = labels[is_number.argmin()].as_py()
            raise BadCell(name, cell, "but data.task=regression needs a number.")
        return Column(name=name, kind="category"), bool(matches(labels, "^(true|false)$").all())

    def _usable(self, chunks: Iterable[pa.Table]) -> Iterator[pa.Table]:
        self.skipped.clear()
        self.count = 0
        for rows in chunks:
            targets = self._targets(rows[self.spec.target])
            keep = np.array(targets.is_valid())
            self.skipped["with no target"] += int((~keep).sum())
            rows = _replace(rows, self.spec.target, targets)
            if name := self.spec.weight:
                values = read_values(rows[name], self._weight_column(name), self.file.notation)
                weights = np.where(values < np.finfo(np.float32).max, values.clip(0), 0)
                weights = weights.astype(np.float32)
                unusable = keep & (weights == 0)
                self.skipped["whose weight is not positive and finite"] += int(unusable.sum())
                rows, keep = _replace(rows, name, pa.array(weights)), keep & ~unusable
            self.count += int(keep.sum())
            yield rows if keep.all() else rows.filter(keep)

    def _weight_column(self, name: str) -> Column:
        return Column(name=name, kind="number", lenient=name in self.spec.chosen_kinds())

    def _targets(self, cells: pa.ChunkedArray) -> pa.Array:
        if self.target.kind == "number":
            return pa.array(read_values(cells, self.target, self.file.notation), from_pandas=True)
        distinct = Distinct.of(cells, self.label_notation.missing)
        labels = distinct.categories()
        labels = pc.if_else(pc.equal(labels, ""), None, labels)
        if self.is_flag:
            if (odd := ~matches(labels.fill_null("0"), "^(true|false|0|1)$")).any():
                cell = labels[odd.argmax()].as_py()
                raise BadCell(self.target.name, cell, "which is neither true nor false.")
            labels = labels.cast(pa.bool_())
        return labels.take(distinct.indices)

    def _check_count(self) -> None:
        if not self.count:
            raise UserError(f"No row of '{self.file.path}' is left. {' '.join(self.notes())}")

    def notes(self) -> list[str]:
        return [
            f"Skipped {count:,} {'row' if count == 1 else 'rows'} of {self.file.path.name} {why}."
            for why, count in self.skipped.items()
            if count
        ]


def distinct_targets(targets: pa.ChunkedArray) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """The different targets, and which of them each row has."""
    encoded = pc.dictionary_encode(targets).combine_chunks()
    values = np.asarray(encoded.dictionary)
    return values.astype(str) if values.dtype == object else values, encoded.indices.to_numpy()


def _replace(rows: pa.Table, name: str, cells: pa.Array) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), name, cells)
