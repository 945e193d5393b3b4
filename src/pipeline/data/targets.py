"""Infers the task from the targets, and turns them into class indices or scaled values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import UserError
from pipeline.plugin.schema import Schema, Task

# Whole numbers with more distinct values than this are amounts, unless data.task says otherwise.
MOST_INFERRED_CLASSES = 20
MOST_CLASSES = 10_000
TARGET_FIELDS = ("task", "outputs", "labels", "target_mean", "target_scale")


def infer_task(values: NDArray[Any], asked: Task | None) -> Task:
    is_number = values.dtype.kind in "iuf"
    if asked == "regression" and not (is_number or values.dtype.kind == "b"):
        example = str(values.flat[0])
        raise UserError(f"data.task=regression needs numbers, but a target is {example!r}.")
    if asked == "classification" and values.ndim > 1:
        raise UserError("data.task=classification needs one label per row, not several.")
    if asked:
        return asked
    if not is_number:
        return "classification"
    if values.ndim > 1 or np.any(values != np.round(values)):
        return "regression"
    return "classification" if len(np.unique(values)) <= MOST_INFERRED_CLASSES else "regression"


def fit_targets(values: NDArray[Any], task: Task) -> dict[str, Any]:
    """The target fields of a Schema, from the training rows' targets."""
    if task == "regression":
        columns = values.reshape(len(values), -1).astype(np.float64)
        return {
            "task": task,
            "outputs": columns.shape[1],
            "target_mean": tuple(columns.mean(0).tolist()),
            "target_scale": tuple(np.where(columns.std(0) > 0, columns.std(0), 1.0).tolist()),
        }
    labels = np.unique(values)
    if len(labels) < 2:
        raise UserError(
            f"Every training row has the label {labels.tolist()[0]!r}, "
            "and classification needs at least two classes."
        )
    if len(labels) > MOST_CLASSES:
        raise UserError(
            f"The target has {len(labels):,} classes, and the limit is {MOST_CLASSES:,}. "
            "If it is an amount, set data.task=regression."
        )
    if labels.dtype.kind == "f" and np.all(labels == np.round(labels)):
        labels = labels.astype(np.int64)
    return {"task": task, "outputs": len(labels), "labels": tuple(labels.tolist())}


def encode_targets(values: NDArray[Any], schema: Schema, source: str) -> NDArray[Any]:
    if schema.task == "regression":
        columns = values.reshape(len(values), -1)
        if columns.shape[1] != schema.outputs or columns.dtype.kind not in "iufb":
            raise UserError(f"{source} must have {schema.outputs} number(s) as each row's target.")
        scaled: NDArray[Any] = (columns - np.array(schema.target_mean)) / schema.target_scale
        return scaled.astype(np.float32)
    present, codes = np.unique(values, return_inverse=True)
    index_of = {label: index for index, label in enumerate(schema.labels)}
    if unknown := [label for label in present.tolist() if label not in index_of]:
        raise UserError(
            f"{source} has labels that the model does not know: {unknown[:5]}. "
            "Correct or remove those rows; or, to train on them from model.init_from, set "
            "model.new_head=true."
        )
    return np.array([index_of[label] for label in present.tolist()], dtype=np.int64)[codes]
