"""Reads a table's target columns, so that labels come back as they were written."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.data.table.cells import BadCell, Distinct, matches, read_values
from pipeline.data.table.columns import Column, Notation, Preprocessing
from pipeline.data.table.infer import ANY_NUMBER, infer_number
from pipeline.data.table.scaling import without_wild
from pipeline.data.table.specs import TableData
from pipeline.errors import UserError
from pipeline.plugin.schema import Schema
from pipeline.tasks import task_type
from pipeline.tasks.classification import MOST_INFERRED_CLASSES

_YES, _NO = "true|t|yes|y|1", "false|f|no|n|0"
_INT64_DIGITS = r"^-?([1-8]\d{18}|9[01]\d{17}|[1-9]\d{0,17}|0)$"


class Target:
    """One target column. Its cells become `kind`: float64, int64, booleans or text."""

    def __init__(
        self,
        name: str,
        cells: pa.ChunkedArray,
        spec: TableData,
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
        """Null where a row has no target."""
        if self.kind == pa.float64():
            return pa.array(read_values(cells, self.column, self._notation), from_pandas=True)
        distinct = Distinct.of(cells, self._missing)
        labels = distinct.categories()
        if self.kind == pa.string():
            place = pc.index_in(labels, self._spellings.categories())
            labels = pc.coalesce(self._spellings.text.take(place), labels)
            return pc.if_else(pc.equal(labels, ""), None, labels).take(distinct.indices)
        is_flag = self.kind == pa.bool_()
        pattern = f"(?i)^({_YES}|{_NO})$" if is_flag else _INT64_DIGITS
        if (odd := distinct.filled & ~matches(labels, pattern)).any():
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
            self._spellings = Distinct.of(pa.chunked_array([labels]), ())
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
        distinct = Distinct.of(cells, self._missing)
        labels = distinct.categories().filter(distinct.filled)
        if wants_amounts and len(labels):
            cell = labels[matches(labels, ANY_NUMBER).argmin()].as_py()
            raise BadCell(self.column.name, cell, f"but data.task={task} needs a number.")
        are_classes = bool(task) or len(labels) <= MOST_INFERRED_CLASSES
        is_long = are_classes and matches(labels, r"^[+-]?\d{16,}$").any()
        if is_long and matches(labels, _INT64_DIGITS).all():
            self.kind = pa.int64()
        elif number and not is_long and _survive_as_numbers(labels, are_classes, bool(task)):
            self.column = number
        elif matches(labels, "^(true|false)$").all():
            self.kind = pa.bool_()
        else:
            # 2.0 and 2 are one label, spelled as it first was.
            self.kind, self._spellings = pa.string(), distinct.composed()

    def _inspect_one_of_several(self, cells: pa.ChunkedArray) -> None:
        distinct = Distinct.of(cells, self._missing)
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


def _survive_as_numbers(labels: pa.Array, are_classes: bool, was_asked: bool) -> bool:
    """False if a number would come back in another spelling, as 007 and 3.10 would."""
    if are_classes and matches(labels, r"^[+-]?0\d+$").any():
        return False
    if not was_asked or matches(labels, r"^[+-]?\d+$").all():
        return True
    # `categories` has made 3 of 3.0, which beside 3.5 comes back as 3.0.
    text = [label.replace(",", ".") for label in labels.to_pylist()]
    is_plain = matches(labels, r"^-?\d+([.,]\d+)?(e[-+]\d+)?$").all()
    return bool(is_plain) and all(repr(float(t)).removesuffix(".0") == t for t in text)


def find_wild_targets(rows: pa.Table, targets: Sequence[Target]) -> list[Column]:
    """Each column of amounts that has wild values, with the range of its other values."""
    found = []
    for target in targets:
        ordinary = without_wild(np.asarray(rows[target.column.name], np.float64))
        if len(ordinary) < len(rows):
            limits = {"low": float(ordinary.min()), "high": float(ordinary.max())}
            found.append(target.column.model_copy(update=limits))
    return found


def tame_targets(rows: pa.Table, columns: Sequence[Column]) -> pa.Table:
    """For training rows only: a held-out row is scored against its target as it is."""
    for column in columns:
        if (place := rows.schema.get_field_index(column.name)) >= 0:
            tame = column.tame(np.asarray(rows[place], np.float64))
            rows = rows.set_column(place, column.name, pa.array(tame))
    return rows


def distinct_targets(rows: pa.Table, names: Sequence[str]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The different targets, and which of them each row has. Several are [rows, columns]."""
    if len(names) > 1:
        values = np.stack([np.asarray(rows[name], np.float64) for name in names], axis=1)
        are_flags = ((values == 0) | (values == 1)).all()
        return values.astype(bool) if are_flags else values, np.arange(len(rows))
    encoded = pc.dictionary_encode(rows[names[0]]).combine_chunks()
    values = np.asarray(encoded.dictionary)
    return values.astype(str) if values.dtype == object else values, encoded.indices.to_numpy()
