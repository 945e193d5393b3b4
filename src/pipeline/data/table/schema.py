"""Holds the spec against the file, and builds the two sides of the schema."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.table.columns import Preprocessing, kind_override
from pipeline.data.table.fit import fit_columns
from pipeline.data.table.formats import TableFile
from pipeline.data.table.labelled import LabelledRows
from pipeline.data.table.notes import Notes
from pipeline.data.table.specs import Table
from pipeline.errors import UserError, suggest
from pipeline.plugin.schema import Schema
from pipeline.tasks import fit_targets, task_type
from pipeline.tasks.classification import MOST_INFERRED_CLASSES

MAX_INPUTS = 50_000


def feature_names(spec: Table, file: TableFile, known: Schema | None, notes: Notes) -> list[str]:
    """The columns that may become inputs. `notes` gets the reason for each of the others."""
    kinds, names = spec.chosen_kinds(), list(filter(None, file.names))
    roles = {"target": [spec.target], "weight": [spec.weight] if spec.weight else []}
    for key, used in (roles | {"exclude": spec.exclude, "columns": list(kinds)}).items():
        # A later file need not have the columns that the first one left out.
        if (key in roles or not known) and (absent := [n for n in used if n not in names]):
            hint = suggest(absent[0], names)
            raise UserError(f"data.{key}: '{file.path}' has no column '{absent[0]}'. {hint}")
    if spec.weight == spec.target:
        raise UserError(f"data.weight: '{spec.target}' is the target. Name another column.")
    excluded = [*spec.exclude, *(name for name, kind in kinds.items() if kind == "ignore")]
    reserved = dict.fromkeys(excluded, "excluded") | dict.fromkeys(roles["weight"], "the weight")
    if known:
        features = [column.name for column in Preprocessing.of(known).columns]
        if taken := [name for name in features if name in (spec.target, *reserved)]:
            raise UserError(
                f"The trained model reads '{taken[0]}', so it cannot be the target or the weight, "
                "or be excluded. Train a new model, without model.init_from."
            )
        return features
    ignored = {f"column {n}": "no name" for n, name in enumerate(file.names, 1) if not name}
    ignored |= {name: reserved[name] for name in names if name in reserved and name != spec.target}
    notes.ignored |= ignored
    return [name for name in names if name not in ignored and name != spec.target]


def fit_inputs(spec: Table, file: TableFile, train: pa.Table, notes: Notes) -> dict[str, Any]:
    """The input fields of a Schema."""
    columns = fit_columns(train, spec, file.notation, notes)
    if not columns:
        reasons = ", ".join(f"'{name}' ({reason})" for name, reason in notes.ignored.items())
        fix = "Add one, or keep one with +data.columns.NAME=number or category."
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
        "categories": tuple(len(column.values) + 1 for column in columns if column.embedded),
        "preprocessing": stored.model_dump(mode="json", exclude_defaults=True),
    }


def fit_labels(
    source: LabelledRows, task: str, values: NDArray[Any], train: pa.Table
) -> dict[str, Any]:
    """The target fields of a Schema. `values` are the different targets of all rows."""
    name = source.spec.target
    if not task_type(task).has_classes:
        return fit_targets(np.asarray(train[name]), task)
    if len(values) > max(MOST_INFERRED_CLASSES, source.count / 2):
        is_text = values.dtype.kind == "U"
        fix = kind_override(name, "number") if is_text else "data.task=regression"
        raise UserError(
            f"data.target: '{name}' has {len(values):,} different values in {source.count:,} rows, "
            f"too many for classes. Name another column or, if it holds amounts, set {fix}."
        )
    return fit_targets(values, task)
