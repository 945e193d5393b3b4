"""Checks examples as they arrive, and gathers them into minibatches."""

import hashlib
import math
import reprlib
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.components.data.arrays.form import ArrayForm
from pipeline.components.data.arrays.load import ArrayRows, encode_split
from pipeline.components.data.splits import TensorSplit, form_of
from pipeline.components.models.warm_start import data_context
from pipeline.components.tasks import MOST_CLASSES, TARGET_FIELDS, task_type
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Schema

Classes = int | Iterable[Any] | None


class Examples:
    """The examples since the last update. The first one decides what the others must look like."""

    def __init__(self, config: Config, classes: Classes) -> None:
        context = data_context(config)
        self.count = self.skipped = 0
        self.digest = hashlib.sha256()
        self._task, self._labels = config.data.task, _labels(classes)
        self._waiting: list[tuple[NDArray[np.float32], Any, float]] = []
        self._fields: dict[str, Any] = {}
        """The schema, as far as it is known."""
        known = context.schema
        if known:
            if not isinstance(form_of(known), ArrayForm) or known.input_dtype != "float32":
                raise UserError(
                    f"model.init_from: that run read {known.form} data, and online examples are "
                    "arrays. Name a run on arrays or images, or a safetensors file."
                )
            self._fields = known.model_dump(
                exclude=set(TARGET_FIELDS) if context.new_targets else None
            )
        if known and not context.new_targets:
            if self._labels and set(self._labels) != set(known.labels):
                raise UserError(
                    f"classes: the run in model.init_from has {list(known.labels) or 'none'}. "
                    "Leave classes out, or add model.new_head=true."
                )
            self._task, self._labels = known.task, known.labels
        elif self._task and task_type(self._task).has_classes != bool(self._labels):
            fix = "Leave out" if self._labels else "Pass"
            raise UserError(f"{fix} classes for data.task={self._task}.")
        elif self._labels:
            labels = {"labels": self._labels, "outputs": len(self._labels)}
            self._fields |= {"task": self._task or "classification", **labels}
        self._known_labels = {label: label for label in self._labels}

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def schema(self) -> Schema:
        """The data's schema, which is complete after the first example."""
        return Schema(**self._fields)

    def add(self, x: Any, y: Any, weight: Any) -> None:
        """Checks and keeps an example. One that is refused or skipped changes nothing."""
        inputs, weight = _numbers(x, "x").astype(np.float32), _plain(weight)
        if not np.isfinite(inputs).all():
            raise UserError("x has NaN or infinity. Fill the gaps first.")
        shape = self._fields.get("input_shape", inputs.shape)
        if inputs.shape != shape:
            raise UserError(f"x has shape {list(inputs.shape)}, but the model takes {list(shape)}.")
        if not isinstance(weight, Real):
            raise UserError(f"weight must be a number, not {weight!r}.")
        target = self._label(_plain(y)) if self._labels else self._values(_plain(y))
        if target is None or not 0 < float(weight) < math.inf:
            self.skipped += 1
            return
        if not self.count:
            self._fields["input_shape"] = inputs.shape
            if not self._labels:
                self._fields |= {"task": self._task or "regression", "outputs": len(target)}
        self._waiting.append((inputs, target, float(weight)))
        self.count += 1

    def peek(self) -> tuple[ArrayRows, TensorSplit]:
        """Returns the waiting examples as they came, and as the model takes them."""
        x, y, weights = map(np.array, zip(*self._waiting, strict=True))
        # Without weights, a loss that only gives its batch's mean works too.
        rows = ArrayRows(x, y, None if (weights == 1).all() else weights.astype(np.float32))
        return rows, encode_split(rows, self.schema, "An example")

    def take(self) -> tuple[ArrayRows, TensorSplit]:
        rows, split = self.peek()
        self._waiting = []
        for values in (rows.x, split.targets.numpy(), rows.weight):
            self.digest.update(b"" if values is None else values.tobytes())
        return rows, split

    def _label(self, y: Any) -> Any:
        if y is None or (isinstance(y, float) and math.isnan(y)):
            return None
        if not isinstance(y, str | Real):
            raise UserError(f"y must be one label, not a {type(y).__name__}.")
        if y not in self._known_labels:
            raise UserError(f"y is {y!r}, which is not in classes: {reprlib.repr(self._labels)}.")
        return self._known_labels[y]

    def _values(self, y: Any) -> NDArray[np.float64] | None:
        if y is None:
            return None
        if self._task is None and not self.count and isinstance(y, str | Integral):
            raise UserError(
                f"y is {y!r}, which looks like a label. Pass classes=[...] to classify, "
                "or add data.task=regression to predict an amount."
            )
        values = _numbers(y, "y").astype(np.float64).ravel()
        outputs = self._fields.get("outputs", len(values))
        if len(values) != outputs:
            raise UserError(f"y has {len(values)} value(s), but the model gives {outputs}.")
        return values if np.isfinite(values).all() else None


def _labels(classes: Classes) -> tuple[Any, ...]:
    if classes is None:
        return ()
    if isinstance(classes, Integral):
        classes = range(min(int(classes), MOST_CLASSES + 1))
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        raise UserError(f"classes must be a count or a list of labels, not {classes!r}.")
    labels = tuple(map(_plain, classes))
    kinds = set(map(type, labels))
    if len(kinds) > 1 or not kinds <= {str, int, float, bool}:
        raise UserError("classes must be all text, or all numbers of one type.")
    if not 2 <= len(set(labels)) == len(labels) <= MOST_CLASSES:
        raise UserError(f"classes must name each class once, and 2 to {MOST_CLASSES:,} of them.")
    # A set's order differs between processes.
    return tuple(sorted(labels)) if isinstance(classes, set | frozenset) else labels


def _plain(value: Any) -> Any:
    """Turns a NumPy or torch scalar into a Python value, and returns anything else as it is."""
    is_array = isinstance(value, np.generic | np.ndarray | torch.Tensor)
    return value.item() if is_array and math.prod(value.shape) == 1 else value


def _numbers(value: Any, name: str) -> NDArray[Any]:
    try:
        array = np.atleast_1d(value.numpy(force=True) if torch.is_tensor(value) else value)
    except ValueError as error:
        raise UserError(f"{name} has rows of different lengths.") from error
    if array.dtype.kind not in "iufb" or not array.size:
        raise UserError(
            f"{name} must be numbers in a list, an array or a tensor, not {reprlib.repr(value)}."
        )
    return array
