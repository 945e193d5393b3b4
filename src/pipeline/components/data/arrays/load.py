"""Checks, splits and scales arrays."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.components.data.copies import KeyedRows, Placement, RowKeys, as_splits, keys_of_arrays
from pipeline.components.data.partition import HELD_BACK, class_totals, class_weights
from pipeline.components.data.splits import TensorSplit
from pipeline.components.tasks import TARGET_FIELDS, fit_targets, infer_task, task_of, task_type
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Data, DataContext, DataSpec, Schema

if TYPE_CHECKING:
    from pipeline.components.data.arrays.specs import ArrayDataSpec

SAMPLE_ROWS = 64


class ArrayRows(NamedTuple):
    x: NDArray[Any]
    y: NDArray[Any]
    weight: NDArray[np.float32] | None
    skipped: int = 0

    def pick(self, which: NDArray[Any]) -> ArrayRows:
        weight = None if self.weight is None else self.weight[which]
        return ArrayRows(self.x[which], self.y[which], weight)


def divide(
    spec: DataSpec,
    context: DataContext,
    main: ArrayRows,
    fixed: dict[str, ArrayRows],
    classes: NDArray[Any] | None,
    keys_of: Callable[[NDArray[Any], NDArray[Any]], RowKeys] = keys_of_arrays,
) -> tuple[dict[str, ArrayRows], Placement]:
    """Cuts from `main` the splits that are not among the `fixed` ones."""
    spec = spec.model_copy(update=dict.fromkeys(fixed, 0.0))
    placement = Placement(spec, context, keys_of(main.x, main.y), classes)
    parts = {name: main.pick(rows) for name, rows in as_splits(placement.place()).items()}
    for name, rows in fixed.items():
        if name not in parts:  # With folds, the fold is the validation split.
            parts[name] = rows
            placement.check_given_split(name, keys_of(rows.x, rows.y))
    return parts, placement


def load_arrays(spec: ArrayDataSpec, context: DataContext) -> Data:
    source = str(getattr(spec, "path", None) or spec.name)
    arrays = spec.arrays()
    main = take_rows(arrays, source)
    fixed = {}
    for name in HELD_BACK:
        setting = getattr(spec, name)
        if isinstance(setting, str):
            fixed[name] = take_rows(spec.read_file(setting), setting)
        elif f"x_{name}" in arrays and setting:
            fixed[name] = take_rows(arrays, source, f"_{name}")

    reused = None if context.new_targets else context.schema
    task = (reused.task if reused else None) or infer_task(main.y, spec.task)
    classes = main.y if task_type(task).has_classes and main.y.ndim == 1 else None
    parts, placement = divide(spec, context, main, fixed, classes)
    train = parts["train"]
    schema = reused
    if schema is None:
        known = context.schema
        inputs = known.model_dump(exclude=set(TARGET_FIELDS)) if known else _fit(train.x, spec)
        schema = Schema(**inputs, **fit_targets(train.y, task))

    skipped = main.skipped + sum(rows.skipped for rows in fixed.values())
    note = f"Skipped {skipped:,} rows with a missing target or a weight that is not positive."
    splits = {name: encode_split(rows, schema, source) for name, rows in parts.items()}
    if spec.class_weights:
        labels = splits["train"].targets.numpy()
        totals = class_totals(schema, labels, train.weight if context.split_version > 1 else None)
        by_row = class_weights(spec.class_weights, schema, totals)[labels]
        splits["train"] = TensorSplit(splits["train"].inputs.numpy(), labels, train.weight, by_row)
    sample = train.x[:: max(1, len(train.x) // SAMPLE_ROWS)][:SAMPLE_ROWS].astype(np.float32)
    digest, notes = fingerprint(main, *fixed.values()), [note] if skipped else []
    return placement.recorded_in(Data(schema, dict(splits), digest, sample, source, notes))


def read_keyed_rows(spec: ArrayDataSpec, path: str | None, part: str, schema: Schema) -> KeyedRows:
    source = path or f"data={spec.name}"
    rows = take_rows(spec.read_file(path) if path else spec.arrays(), source, part and f"_{part}")
    return KeyedRows(encode_split(rows, schema, source), keys_of_arrays(rows.x, rows.y))


def take_rows(arrays: Mapping[str, Any], source: str, suffix: str = "") -> ArrayRows:
    """Returns one split's arrays, checked, and without the rows that cannot be trained on."""
    if missing := [name + suffix for name in "xy" if name + suffix not in arrays]:
        raise UserError(f"{source} has no array '{missing[0]}'.")
    x, y = (np.atleast_1d(arrays[name + suffix]) for name in "xy")
    x = x[:, None] if x.ndim == 1 else x
    y = y[:, 0] if y.shape[1:] == (1,) else y
    y = y.astype(str) if y.dtype.kind in "OS" else y
    weight = arrays.get(f"weight{suffix}")
    weight = None if weight is None else np.asarray(weight, dtype=np.float32).ravel()
    for name, values in [("y", y), ("weight", weight)]:
        if values is not None and len(values) != len(x):
            raise UserError(f"{source}: x has {len(x)} rows, but {name} has {len(values)}.")
    if x.dtype.kind not in "iufb" or not x.size:
        raise UserError(f"{source}: x must hold numbers, at least one in a row.")
    if not np.isfinite(x).all():
        row = np.argwhere(~np.isfinite(x))[0, 0]
        raise UserError(
            f"{source}: x has NaN or infinity, first in row {row}. "
            "Fill the gaps, or use data=table, which handles them."
        )
    usable = np.ones(len(y), dtype=bool)
    if y.dtype.kind == "f":
        usable &= np.isfinite(y.reshape(len(y), -1)).all(1)
    if weight is not None:
        usable &= np.isfinite(weight) & (weight > 0)
    if not usable.any():
        raise UserError(f"{source}: no row has both a target and a positive weight.")
    rows = ArrayRows(x, y, weight)
    return rows if usable.all() else rows.pick(usable)._replace(skipped=int((~usable).sum()))


def encode_split(rows: ArrayRows, schema: Schema, source: str) -> TensorSplit:
    if rows.x.shape[1:] != schema.input_shape:
        raise UserError(
            f"{source} has rows of shape {list(rows.x.shape[1:])}, "
            f"but the model takes {list(schema.input_shape)}."
        )
    per_channel = (-1,) + (1,) * (rows.x.ndim - 2)
    inputs = rows.x.astype(np.float32)
    inputs -= np.array(schema.input_mean, dtype=np.float32).reshape(per_channel)
    inputs /= np.array(schema.input_scale, dtype=np.float32).reshape(per_channel)
    return TensorSplit(inputs, task_of(schema).encode(rows.y, source), rows.weight)


def fingerprint(*splits: ArrayRows) -> str:
    digest = hashlib.sha256()
    for rows in splits:
        for values in (rows.x, rows.y, rows.weight):
            if values is not None:
                digest.update(f"{values.dtype}{values.shape}".encode())
                digest.update(np.ascontiguousarray(values).view(np.uint8).data)
    return digest.hexdigest()


def _fit(x: NDArray[Any], spec: ArrayDataSpec) -> dict[str, Any]:
    if not spec.standardize:
        return {"input_shape": x.shape[1:]}
    # Rows with three axes have channels first; with two, they may be grey images.
    axes = None if x.ndim == 3 else (0, *range(2, x.ndim))
    mean, scale = (np.atleast_1d(f(x, axis=axes, dtype=np.float64)) for f in (np.mean, np.std))
    return {
        "input_shape": x.shape[1:],
        "input_mean": tuple(mean.tolist()),
        "input_scale": tuple(np.where(scale > 0, scale, 1.0).tolist()),
    }
