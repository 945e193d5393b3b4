"""Builds a user's Dataset or DataModule, and works out what its batches hold."""

import functools
import hashlib
import itertools
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from pipeline.compat.lightning import is_instance, overrides
from pipeline.compat.torch import tree_leaves
from pipeline.data.custom.batches import SAMPLE_ROWS, convert, describe
from pipeline.data.custom.datamodule import LOADER_METHODS, module_splits
from pipeline.data.custom.loaders import LoaderSplit
from pipeline.data.custom.options import CustomOptions
from pipeline.data.custom.order import OrderWatch
from pipeline.data.custom.splits import DatasetSplit, StreamSplit, UserSplit
from pipeline.data.partition import HELD_BACK, fractions, partition
from pipeline.errors import UserError
from pipeline.plugin.custom import call, locate
from pipeline.plugin.data import Data, DataContext, Plan, Split
from pipeline.plugin.schema import Schema

SPLITS = ("train", *HELD_BACK)
SURVEYED_ROWS = 2048
STREAM_BLOCK = 100


def build_source(spec: CustomOptions) -> Any:
    return call(locate(spec.import_path, "data._target_"), "data", spec.source_arguments())


def load_custom(spec: CustomOptions, context: DataContext) -> Data:
    if paths := [name for name in HELD_BACK if isinstance(getattr(spec, name), str)]:
        raise UserError(f"data.{paths[0]}: data=custom takes a fraction here, not a path.")
    source = build_source(spec)
    splits = splits_of(source, spec)
    if "train" not in splits:
        raise UserError(f"{spec.import_path} gives no training data.")

    plan = Plan(SAMPLE_ROWS, shuffle=splits["train"].rows is not None)
    surveyed = _first_rows(splits["train"], plan, SURVEYED_ROWS)
    if not surveyed:
        raise UserError(f"{spec.import_path} gives no training rows.")
    schema, sample = describe(surveyed, spec, source, _dataset(splits["train"]))
    if context.schema and not context.new_targets:
        schema = context.schema
    for split in splits.values():
        split.convert = functools.partial(convert, schema) if schema.task else split.convert
    sizes = [split.rows for split in splits.values()]
    fingerprint = _fingerprint(sizes, surveyed)
    datamodule = source if is_instance(source, "LightningDataModule") else None
    return Data(schema, dict(splits), fingerprint, sample, spec.import_path, datamodule=datamodule)


def undescribed(spec: CustomOptions, why: str) -> Data:
    """For loaders that work only within training, such as those that read the module's state."""
    source = build_source(spec)
    names = [name for name, method in LOADER_METHODS.items() if overrides(source, method)]
    splits: dict[str, Split] = {
        name: LoaderSplit([]) for name in names if name == "train" or getattr(spec, name)
    }
    note = f"It cannot be read before training ({why}), so only the module's own metrics are known."
    datamodule = source if is_instance(source, "LightningDataModule") else None
    schema = Schema(task=None, input_shape=(), outputs=0)
    return Data(schema, splits, _fingerprint([], []), None, spec.import_path, [note], datamodule)


def splits_of(source: Any, spec: CustomOptions) -> dict[str, UserSplit]:
    if hasattr(source, "train_dataloader"):
        return module_splits(source, spec)
    if isinstance(source, Mapping):
        if unknown := set(source) - set(SPLITS):
            raise UserError(f"A dict of data takes train, validation and test, not {min(unknown)}.")
        whole = spec.model_copy(update=dict.fromkeys(HELD_BACK, 0.0))
        rest = spec.model_copy(update=dict.fromkeys(set(HELD_BACK) & set(source), 0.0))
        given = {n: splits_of(source[n], whole)["train"] for n in HELD_BACK if n in source}
        return (splits_of(source["train"], rest) if "train" in source else {}) | given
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


def _stream_splits(source: Any, spec: CustomOptions) -> dict[str, UserSplit]:
    """Each block of rows is divided in the same seeded way, so the length need not be known."""
    names = [n for n, s in fractions(spec).items() for _ in range(max(1, round(s * STREAM_BLOCK)))]
    names += ["train"] * (STREAM_BLOCK - len(names))
    random.Random(spec.split_seed).shuffle(names)

    def keeps(name: str) -> Callable[[int], bool]:
        return lambda number: names[number % len(names)] == name

    watch = OrderWatch() if len(set(names)) > 1 else None
    return {n: StreamSplit(source, keeps(n), watch) for n in SPLITS if n in names}


def _first_rows(split: UserSplit, plan: Plan, rows: int) -> list[Any]:
    batches, seen = [], 0
    for raw, count, _ in split.raw_batches(plan):
        batches.append(raw)
        if (seen := seen + count) >= rows:
            break
    return batches


def _dataset(split: Any) -> Any:
    dataset = getattr(getattr(split, "loader", split), "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def _fingerprint(sizes: list[int | None], batches: list[Any]) -> str:
    """Of the sizes and the surveyed rows; reading a user's whole data could take hours."""
    digest = hashlib.sha256(repr(sizes).encode())
    for leaf in itertools.chain.from_iterable(map(tree_leaves, batches)):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            digest.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
