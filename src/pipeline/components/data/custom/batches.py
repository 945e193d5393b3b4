"""Works out the inputs and the targets in a user's batches. Both reach the model unscaled."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pipeline.components.data import named_form
from pipeline.components.data.copies import RowKeys, content_numbers, keys_of_arrays, keys_of_images
from pipeline.components.data.custom.specs import CustomOptions
from pipeline.components.tasks import MOST_CLASSES, fit_targets, task_type
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import NamedTensors, Schema

SAMPLE_ROWS = 64
SMALL_ROW = 1024
"""A row of up to this many values may repeat by chance, as one of a table does."""
TARGET_KEYS = ("labels", "label", "target", "targets", "y")


def describe(
    batches: list[Any], spec: CustomOptions, source: Any, dataset: Any
) -> tuple[Schema, Any]:
    """Returns the schema and the sample rows. `dataset` holds the training rows."""
    fields, sample = describe_inputs(batches)
    if not fields:
        return Schema(task=None, input_shape=(), outputs=0), None
    _, targets = inputs_and_targets(batches[0])
    about_targets = None
    if isinstance(targets, torch.Tensor) and targets.ndim <= 2:
        about_targets = _describe_targets(
            [inputs_and_targets(b)[1] for b in batches], spec, source, dataset
        )
    return Schema(**about_targets or {"task": None, "outputs": 0}, **fields), sample


def describe_inputs(batches: list[Any]) -> tuple[dict[str, Any], Any]:
    """Returns the schema's input fields and the sample rows, if the inputs are tensors."""
    inputs, _ = inputs_and_targets(batches[0])
    if isinstance(inputs, NamedTensors):
        return named_form.describe(inputs[:SAMPLE_ROWS])
    if not isinstance(inputs, torch.Tensor):
        return {}, None
    dtype = torch.int64 if inputs.dtype in (torch.int64, torch.int32) else torch.float32
    alike = [x for x, _ in map(inputs_and_targets, batches) if x.shape[1:] == inputs.shape[1:]]
    sample = torch.cat(alike)[:SAMPLE_ROWS].to("cpu", dtype).numpy()
    return {"input_shape": sample.shape[1:], "input_dtype": sample.dtype.name}, sample


def convert(schema: Schema, batch: Any) -> tuple[Any, torch.Tensor]:
    inputs, targets = inputs_and_targets(batch)
    if not schema.named_inputs:
        inputs = inputs.to(getattr(torch, schema.input_dtype))
    if not schema.labels or targets[0].numel() > 1:
        return inputs, targets.float().reshape(len(targets), -1)
    # A batch hook may have moved the targets. CUDA then refuses such a label itself, and reading
    # them here would make every step wait for the GPU.
    highest = int(targets.max()) if targets.device.type in ("cpu", "mps") else 0
    if highest >= schema.outputs:
        raise UserError(
            f"The data has the label {highest}, but its first rows showed only "
            f"{schema.outputs} classes. Set data.classes to their number."
        )
    return inputs, targets.long().flatten()


def row_keys(batches: list[Any], schema: Schema) -> RowKeys:
    """Returns a hash of each row, and whether it is one that repeats by chance."""
    inputs, targets = zip(*map(inputs_and_targets, batches), strict=True)
    shapes = {getattr(batch, "shape", (0, 0))[1:] for batch in inputs}
    if shapes == {schema.input_shape} and 0 < math.prod(schema.input_shape) <= SMALL_ROW:
        x = torch.cat(inputs).detach().cpu().float().numpy()
        y = torch.cat(targets).detach().cpu().float().numpy() if schema.task else np.zeros(len(x))
        return keys_of_arrays(x.reshape(len(x), -1), y)
    contents = (
        b"".join(tensor.detach().cpu().float().numpy().tobytes() for tensor in row)
        for batch in inputs
        for row in zip(*(batch.values() if isinstance(batch, dict) else [batch]), strict=True)
    )
    hashes = content_numbers(contents)
    return keys_of_images(hashes, np.zeros(len(hashes)))


def target_key(batch: Mapping[str, Any]) -> str | None:
    return next((key for key in TARGET_KEYS if key in batch), None)


def inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    """Returns a batch's inputs, and its targets or None."""
    if isinstance(batch, Mapping):
        key = target_key(batch)
        inputs = {k: v for k, v in batch.items() if k != key and isinstance(v, torch.Tensor)}
        if key and inputs:
            return NamedTensors(inputs) if len(inputs) > 1 else inputs.popitem()[1], batch[key]
        batch = list(batch.values())
    items = list(batch) if isinstance(batch, list | tuple) else [batch]
    first = items[0]
    if isinstance(first, Mapping) and all(isinstance(v, torch.Tensor) for v in first.values()):
        first = NamedTensors(first)
    return first, items[1] if len(items) == 2 else None


def _describe_targets(
    batches: list[torch.Tensor], spec: CustomOptions, source: Any, dataset: Any
) -> dict[str, Any] | None:
    """Returns the schema's target fields, or None for targets that no task of ours reads."""
    first = batches[0]
    is_label = not first.is_floating_point() and first.shape[1:] in ((), (1,))
    if not (spec.task or is_label or first.is_floating_point()):
        return None
    task = spec.task or ("classification" if is_label else "regression")
    if task_type(task).predicts_amounts:
        return {"task": task, "outputs": first[0].numel()}
    if not task_type(task).has_classes:
        return fit_targets(torch.cat(batches).cpu().numpy(), task)
    targets = torch.cat([batch.flatten() for batch in batches])
    if targets.min() < 0 or targets.max() >= MOST_CLASSES:
        return None
    names = _class_names(source) or _class_names(dataset)
    declared = len(_class_names(source)) or getattr(source, "num_classes", 0) or len(names)
    classes = spec.classes or max(declared, int(targets.max()) + 1, 2)
    fields = fit_targets(np.arange(classes), task)
    if len(set(names)) == classes and all(isinstance(name, str) for name in names):
        fields["labels"] = tuple(names)
    return fields


def _class_names(source: Any) -> list[Any]:
    """Returns the class names of a torchvision or Hugging Face data set, in index order."""
    features = getattr(source, "features", None)
    if isinstance(features, Mapping):
        for key in TARGET_KEYS:
            names = getattr(features.get(key), "names", None)
            if names:
                return list(names)
    classes = getattr(source, "classes", ())
    return list(classes) if hasattr(classes, "__len__") else []
