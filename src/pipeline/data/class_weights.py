"""`data.class_weights`, for any data with classes."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import UserError
from pipeline.plugin.schema import Schema
from pipeline.tasks import task_of


def class_weights(
    setting: Literal["balanced"] | list[float], schema: Schema, counts: NDArray[np.int64]
) -> NDArray[np.float32]:
    """A weight for each class, given how many training rows each has."""
    if not task_of(schema).has_classes:
        raise UserError(f"data.class_weights needs classes, but the task is {schema.task}.")
    if setting == "balanced":
        weights: NDArray[np.float64] = counts.sum() / np.count_nonzero(counts) / counts.clip(1)
        return weights.astype(np.float32)
    if len(setting) != len(schema.labels):
        labels = [str(label) for label in schema.labels]
        raise UserError(f"data.class_weights needs a weight for each of {labels}, in order.")
    return np.array(setting, np.float32)
