"""Holds the spec against the file, and builds the two sides of the schema."""

from typing import Any

import pyarrow as pa

from pipeline.data.table.columns import Preprocessing, kind_override
from pipeline.data.table.division import Division
from pipeline.data.table.fit import fit_columns
from pipeline.data.table.formats import TableFile
from pipeline.data.table.labelled import LabelledRows
from pipeline.data.table.notes import Notes
from pipeline.data.table.specs import TableData
from pipeline.data.table.targets import distinct_targets, find_wild_targets, tame_targets
from pipeline.errors import UserError, suggest
from pipeline.plugin.data import DataContext
from pipeline.plugin.schema import Schema
from pipeline.tasks import TARGET_FIELDS, fit_targets, task_type
from pipeline.tasks.classification import MOST_INFERRED_CLASSES

MAX_INPUTS = 50_000


def feature_names(
    spec: TableData, file: TableFile, known: Schema | None, notes: Notes
) -> list[str]:
    """The columns that may become inputs. `notes` gets the reason for each of the others."""
    kinds, names = spec.chosen_kinds(), list(filter(None, file.names))
    roles = {key: [name] for key in ("weight", "group", "time") if (name := getattr(spec, key))}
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


def fit_schema(
    source: LabelledRows,
    division: Division,
    features: list[str],
    context: DataContext,
    notes: Notes,
) -> Schema:
    wild = []
    if task_type(division.task).predicts_amounts:
        wild = find_wild_targets(division.train, source.targets)
    outputs = _fit_targets(source, division, tame_targets(division.train, wild))
    if context.schema:
        inputs = context.schema.model_dump(exclude=set(TARGET_FIELDS))
    else:
        train, reads_text = division.train.select(features), bool(context.preprocessing.tokenizer)
        inputs = _fit_inputs(source.spec, source.file, train, notes, reads_text)
    about_targets = {"target_unit": source.targets[0].column.unit, "wild_targets": wild}
    stored = Preprocessing.model_validate(inputs["preprocessing"] | about_targets)
    inputs["preprocessing"] = stored.model_dump(mode="json", exclude_defaults=True)
    return context.with_files(Schema(**inputs, **outputs))


def _fit_inputs(
    spec: TableData, file: TableFile, train: pa.Table, notes: Notes, reads_text: bool
) -> dict[str, Any]:
    """The input fields of a Schema."""
    columns = fit_columns(train, spec, file.notation, notes, reads_text)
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
    """The target fields of a Schema. Classes come from all rows, and scales from training."""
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
