"""Builds a user's Dataset or DataModule, and works out what its batches hold."""

from __future__ import annotations

import functools
import hashlib
import inspect
import itertools
import random
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from pipeline.data.custom.splits import DatasetSplit, LoaderSplit, StreamSplit, UserSplit
from pipeline.data.partition import HELD_BACK, fractions, partition
from pipeline.data.targets import MOST_CLASSES, fit_targets
from pipeline.errors import UserError
from pipeline.plugin.custom import call, locate
from pipeline.plugin.data import Data, DataContext, Plan
from pipeline.plugin.schema import Schema

if TYPE_CHECKING:
    from pipeline.data.custom.specs import CustomData

SPLITS = ("train", *HELD_BACK)
SURVEYED_ROWS = 2048
SAMPLE_ROWS = 64
STREAM_BLOCK = 100


def load_custom(spec: CustomData, context: DataContext) -> Data:
    if paths := [name for name in HELD_BACK if isinstance(getattr(spec, name), str)]:
        raise UserError(f"data.{paths[0]}: data=custom takes a fraction here, not a path.")
    target = locate(spec.import_path, "data._target_")
    arguments = spec.arguments
    if "batch_size" in inspect.signature(target).parameters:
        arguments["batch_size"] = spec.batch_size
    source = call(target, "data", arguments)
    splits = _splits(source, spec)
    if "train" not in splits:
        raise UserError(f"{spec.import_path} gives no training data.")

    plan = Plan(SAMPLE_ROWS, shuffle=splits["train"].rows is not None)
    surveyed = _first_rows(splits["train"], plan, SURVEYED_ROWS)
    if not surveyed:
        raise UserError(f"{spec.import_path} gives no training rows.")
    schema, sample = _describe(surveyed, spec, source)
    if context.schema and not context.new_targets:
        schema = context.schema
    for split in splits.values():
        split.convert = functools.partial(_convert, schema) if schema.task else split.convert
    sizes = [split.rows for split in splits.values()]
    fingerprint = _fingerprint(sizes, surveyed)
    datamodule = source if _is_datamodule(source) else None
    return Data(schema, dict(splits), fingerprint, sample, spec.import_path, datamodule=datamodule)


def _is_datamodule(source: Any) -> bool:
    return any(base.__name__ == "LightningDataModule" for base in type(source).__mro__)


def _splits(source: Any, spec: CustomData) -> dict[str, UserSplit]:
    if hasattr(source, "train_dataloader"):
        from pipeline.data.custom.datamodule import module_splits

        return module_splits(source, spec)
    if isinstance(source, Mapping):
        if unknown := set(source) - set(SPLITS):
            raise UserError(f"A dict of data takes train, validation and test, not {min(unknown)}.")
        whole = spec.model_copy(update=dict.fromkeys(HELD_BACK, 0.0))
        rest = spec.model_copy(update=dict.fromkeys(set(HELD_BACK) & set(source), 0.0))
        given = {n: _splits(source[n], whole)["train"] for n in HELD_BACK if n in source}
        return (_splits(source["train"], rest) if "train" in source else {}) | given
    if isinstance(source, DataLoader):
        return {"train": LoaderSplit(source)}
    if hasattr(source, "__getitem__") and not isinstance(source, IterableDataset):
        cuts = partition(len(source), spec)
        return {name: DatasetSplit(source, rows, spec.workers) for name, rows in cuts.items()}
    if hasattr(source, "__iter__") and not hasattr(source, "__next__"):
        return _stream_splits(source, spec)
    raise UserError(
        f"data._target_: {spec.import_path} gave a {type(source).__name__}. It must give a "
        "Dataset, an IterableDataset, a LightningDataModule, or a dict of them by split."
    )


def _stream_splits(source: Any, spec: CustomData) -> dict[str, UserSplit]:
    """Each block of rows is divided in the same seeded way, so the length need not be known."""
    names = [n for n, s in fractions(spec).items() for _ in range(max(1, round(s * STREAM_BLOCK)))]
    names += ["train"] * (STREAM_BLOCK - len(names))
    random.Random(spec.split_seed).shuffle(names)

    def keeps(name: str) -> Callable[[int], bool]:
        return lambda number: names[number % len(names)] == name

    return {n: StreamSplit(source, keeps(n)) for n in SPLITS if n in names}


def _first_rows(split: UserSplit, plan: Plan, rows: int) -> list[Any]:
    batches, seen = [], 0
    for raw, count, _ in split.raw_batches(plan):
        batches.append(raw)
        if (seen := seen + count) >= rows:
            break
    return batches


def _tensors(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    return list(batch) if isinstance(batch, list | tuple) else [batch]


def _describe(batches: list[Any], spec: CustomData, source: Any) -> tuple[Schema, Any]:
    """The schema and the sample rows. Users' inputs reach their model unscaled."""
    first = _tensors(batches[0])
    if not isinstance(first[0], torch.Tensor):
        return Schema(task=None, input_shape=(), outputs=0), None
    dtype = torch.float32 if _is_amount(first[0]) else torch.int64
    alike = [x for x in (_tensors(b)[0] for b in batches) if x.shape[1:] == first[0].shape[1:]]
    sample = torch.cat(alike)[:SAMPLE_ROWS].to(dtype).numpy()
    inputs: dict[str, Any] = {"input_shape": sample.shape[1:], "input_dtype": sample.dtype.name}
    if len(first) != 2 or not isinstance(first[1], torch.Tensor) or first[1].ndim > 2:
        return Schema(task=None, outputs=0, **inputs), sample

    is_label = not first[1].is_floating_point() and first[1].shape[1:] in ((), (1,))
    task = spec.task or ("classification" if is_label else "regression")
    if task == "regression":
        if not first[1].is_floating_point() and not spec.task:  # Such as a sequence of tokens.
            return Schema(task=None, outputs=0, **inputs), sample
        # Unscaled, so that a user's model and loss mean what they meant before.
        return Schema(task=task, outputs=first[1][0].numel(), **inputs), sample
    targets = torch.cat([_tensors(batch)[1].flatten() for batch in batches])
    if targets.min() < 0 or targets.max() >= MOST_CLASSES:
        return Schema(task=None, outputs=0, **inputs), sample
    declared = len(getattr(source, "classes", ())) or getattr(source, "num_classes", 0)
    classes = spec.classes or max(declared, int(targets.max()) + 1, 2)
    return Schema(**fit_targets(np.arange(classes), task), **inputs), sample


def _is_amount(inputs: torch.Tensor) -> bool:
    return inputs.dtype not in (torch.int64, torch.int32)


def _convert(schema: Schema, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    inputs, targets = _tensors(batch)
    inputs = inputs.to(getattr(torch, schema.input_dtype))
    if schema.task == "regression":
        return inputs, targets.float().reshape(len(targets), -1)
    if (highest := int(targets.max())) >= schema.outputs:
        raise UserError(
            f"The data has the label {highest}, but its first rows showed only "
            f"{schema.outputs} classes. Set data.classes to their number."
        )
    return inputs, targets.long().flatten()


def _fingerprint(sizes: list[int | None], batches: list[Any]) -> str:
    """Of the sizes and the surveyed rows; reading a user's whole data could take hours."""
    digest = hashlib.sha256(repr(sizes).encode())
    for leaf in itertools.chain.from_iterable(map(tree_leaves, batches)):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            digest.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
