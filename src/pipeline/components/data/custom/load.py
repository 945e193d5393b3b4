"""Builds a user's Dataset or DataModule, divides it into splits, and describes its batches.

This happens outside Lightning's loops. A user's LightningModule trains on an instance of its own.
"""

import functools
import hashlib
import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

from pipeline.components.data.copies import SHARED_BY_CHANCE, input_part
from pipeline.components.data.custom.batches import SAMPLE_ROWS, convert, describe, row_keys
from pipeline.components.data.custom.loaders import LoaderSplit
from pipeline.components.data.custom.specs import CustomOptions
from pipeline.components.data.custom.splits import (
    DatasetSplit,
    OrderWatch,
    StreamSplit,
    UserSplit,
    row_count,
)
from pipeline.components.data.partition import HELD_BACK, fractions, partition
from pipeline.components.data.randomness import RandomState
from pipeline.core.compat.lightning import (
    idle_trainer,
    is_instance,
    is_sequential,
    overrides,
    package_of,
    set_progress,
)
from pipeline.core.compat.torch import tree_leaves
from pipeline.core.errors import UserError
from pipeline.core.plugin.custom import call, locate
from pipeline.core.plugin.data import Data, DataContext, Plan, Schema, Split

LOADER_METHODS = {
    "train": "train_dataloader",
    "validation": "val_dataloader",
    "test": "test_dataloader",
}
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
SPLITS = ("train", *HELD_BACK)
_SURVEYED_ROWS = 2048
_SEARCHED_ROWS = 512
_STREAM_BLOCK = 100


def build_source(spec: CustomOptions) -> Any:
    return call(locate(spec.import_path, "data._target_"), "data", spec.source_arguments())


def load_custom(spec: CustomOptions, context: DataContext) -> Data:
    for name in HELD_BACK:
        if isinstance(getattr(spec, name), str):
            raise UserError(f"data.{name}: data=custom takes a fraction here, not a path.")
    source = build_source(spec)
    unknown = set(source) - {*SPLITS, *context.own_sets} if isinstance(source, Mapping) else ()
    if unknown and context.schema is None:  # It may be a split under another name, such as val.
        name = min(map(str, unknown))
        raise UserError(
            f"A dict of data takes train, validation and test, not {name}. To score it as a set "
            f"of its own, add +eval.{name}.split={name}."
        )
    splits = splits_of(source, spec)
    if "train" not in splits:
        raise UserError(f"{spec.import_path} gives no training data.")

    plan = Plan(SAMPLE_ROWS, shuffle=splits["train"].rows is not None)
    surveyed = _first_rows(splits["train"], plan, _SURVEYED_ROWS)
    if not surveyed:
        raise UserError(f"{spec.import_path} gives no training rows.")
    schema, sample = describe(surveyed, spec, source, _dataset(splits["train"]))
    if context.schema and not context.new_targets:
        schema = context.schema
    for split in splits.values():
        _converting(split, schema)
    sizes = [split.rows for split in splits.values()]
    digest = fingerprint(sizes, surveyed)
    datamodule = source if is_instance(source, "LightningDataModule") else None
    data = Data(schema, dict(splits), digest, sample, spec.import_path, datamodule=datamodule)
    if sample is not None and context.split_version > 1:
        data.warnings.extend(_copy_warnings(splits, surveyed, schema))
    return data


def _copy_warnings(
    splits: Mapping[str, UserSplit], trained: list[Any], schema: Schema
) -> Iterator[str]:
    """Looks for held-out rows among some training rows. Reading all of them could take hours."""
    plan = Plan(SAMPLE_ROWS, shuffle=splits["train"].rows is not None)
    cut = [split for split in splits.values() if split.is_cut]
    held = [batch for split in cut for batch in _first_rows(split, plan, _SEARCHED_ROWS)]
    if not held:
        return
    keys, is_common = row_keys([*trained, *held], schema)
    inputs, count = input_part(keys), sum(map(row_count, trained))
    is_copy = np.isin(inputs[count:], inputs[:count]) & ~is_common[count:]
    share_read = count / (splits["train"].rows or count)
    if is_copy.mean() > SHARED_BY_CHANCE * share_read:
        yield (
            f"possible leak: {is_copy.sum():,} of {len(is_copy):,} held-out rows that were checked "
            "are duplicates of training rows, since your Dataset is split by position. Remove the "
            "duplicates, or return a dict with train, validation and test."
        )


def load_file(spec: CustomOptions, path: str, schema: Schema) -> Split:
    """Gives the user's class another path. If it divides the rows, its test split is scored."""
    target, key = locate(spec.import_path, "data._target_"), spec.path_argument
    arguments = spec.source_arguments()
    if key not in arguments and key not in inspect.signature(target).parameters:
        raise UserError(
            f"{spec.import_path} has no argument '{key}' in which to be given '{path}'. Name the "
            "right one with data.path_argument=NAME."
        )
    with RandomState(spec.split_seed):
        source = call(target, "data", arguments | {key: path})
        if isinstance(source, Mapping) or hasattr(source, "train_dataloader"):
            return _converting(_named_set(source, spec, "test"), schema)
        return _converting(_undivided(source, spec), schema)


def load_own_set(spec: CustomOptions, name: str, schema: Schema) -> Split:
    with RandomState(spec.split_seed):
        return _converting(_named_set(build_source(spec), spec, name), schema)


def _named_set(source: Any, spec: CustomOptions, name: str) -> UserSplit:
    method = f"{name}_dataloader"
    if isinstance(source, Mapping) and name in source:
        return _undivided(source[name], spec)
    if hasattr(source, "train_dataloader") and hasattr(source, method):
        found = _module_splits(source, {name: method})
        if found:
            return found[name]
    raise UserError(
        f"{spec.import_path} gives no set '{name}'. Return a dict with that key, or a DataModule "
        f"with a method {method}."
    )


def _undivided(source: Any, spec: CustomOptions) -> UserSplit:
    return splits_of(source, spec.model_copy(update=dict.fromkeys(HELD_BACK, 0.0)))["train"]


def _converting(split: UserSplit, schema: Schema) -> UserSplit:
    if schema.task:
        split.convert = functools.partial(convert, schema)
    return split


def undescribed(spec: CustomOptions, why: str) -> Data:
    """Returns data without a schema, for loaders that work only within training."""
    source = build_source(spec)
    names = [name for name, method in LOADER_METHODS.items() if overrides(source, method)]
    splits: dict[str, Split] = {
        name: LoaderSplit([]) for name in names if name == "train" or getattr(spec, name)
    }
    note = f"It cannot be read before training ({why}), so only the module's own metrics are known."
    datamodule = source if is_instance(source, "LightningDataModule") else None
    schema = Schema(task=None, input_shape=(), outputs=0)
    return Data(schema, splits, fingerprint([], []), None, spec.import_path, [note], datamodule)


def splits_of(source: Any, spec: CustomOptions) -> dict[str, UserSplit]:
    if hasattr(source, "train_dataloader"):
        used = {
            n: method for n, method in LOADER_METHODS.items() if n == "train" or getattr(spec, n)
        }
        return _module_splits(source, used)
    if isinstance(source, Mapping):
        rest = spec.model_copy(update=dict.fromkeys(set(HELD_BACK) & set(source), 0.0))
        given = {n: _undivided(source[n], spec) for n in HELD_BACK if n in source}
        return (splits_of(source["train"], rest) if "train" in source else {}) | given
    if isinstance(source, DataLoader):
        return {"train": LoaderSplit(source)}
    if hasattr(source, "__getitem__") and not isinstance(source, IterableDataset):
        cuts = partition(len(source), spec)
        splits: dict[str, UserSplit] = {
            name: DatasetSplit(source, rows, spec.workers) for name, rows in cuts.items()
        }
    elif hasattr(source, "__iter__") and not hasattr(source, "__next__"):
        splits = _stream_splits(source, spec)
    else:
        raise UserError(
            f"data._target_: {spec.import_path} gave a {type(source).__name__}. It must give a "
            "Dataset, an IterableDataset, a LightningDataModule, or a dict of them by split."
        )
    for name in splits.keys() - {"train"}:
        splits[name].is_cut = True
    return splits


def _module_splits(module: Any, methods: Mapping[str, str]) -> dict[str, UserSplit]:
    pl = package_of(module)
    module.trainer = trainer = idle_trainer(pl, module)
    # A LightningModule's own hooks are called by Lightning.
    has_hooks = any(overrides(module, hook) for hook in BATCH_HOOKS)
    has_hooks = has_hooks and not isinstance(module, torch.nn.Module)
    if overrides(module, "prepare_data"):
        module.prepare_data()
    splits: dict[str, UserSplit] = {}
    if overrides(module, "setup"):
        module.setup("fit")
    for name, method in methods.items():
        if name in LOADER_METHODS and not overrides(module, method):
            continue
        if name not in ("train", "validation") and overrides(module, "setup"):
            module.setup("test")
        try:
            loaders = as_list(pl, getattr(module, method)(), name)
        except NotImplementedError:
            if name != "test":
                raise
            continue  # `fit` never asks for this loader, so a project may well have none.
        hooks = functools.partial(_through_hooks, module, trainer, name)
        parts = [
            LoaderSplit(loader, functools.partial(hooks, index) if has_hooks else None)
            for index, loader in enumerate(loaders)
        ]
        if parts:
            splits[name], parts[0].further = parts[0], parts[1:]
    return splits


def as_list(pl: Any, given: Any, split: str) -> list[Any]:
    """Returns a split's loaders. Several training loaders become one, as in Lightning."""
    combined = pl.utilities.CombinedLoader
    if isinstance(given, combined):
        in_turn = split != "train" and is_sequential(given)
        return list(given.flattened) if in_turn else [given]
    members = list(given.values()) if isinstance(given, Mapping) else given
    if not isinstance(members, list | tuple) or not any(isinstance(m, DataLoader) for m in members):
        return [] if given is None or members == [] else [given]
    if split != "train" or (len(members) == 1 and not isinstance(given, Mapping)):
        return list(members)
    return [combined(given, "max_size_cycle")]


def _through_hooks(module: Any, idle: Any, split: str, index: int, batch: Any, plan: Plan) -> Any:
    before, transfer, after = (overrides(module, hook) for hook in BATCH_HOOKS)
    set_progress(idle, plan.epoch)
    stage = "testing" if split == "test" else "validating"
    setattr(idle, "training" if plan.training else stage, True)
    device, attached, module.trainer = torch.device(plan.device), module.trainer, idle
    try:
        batch = module.on_before_batch_transfer(batch, index) if before else batch
        if transfer or after:
            batch = module.transfer_batch_to_device(batch, device, index)
        return module.on_after_batch_transfer(batch, index) if after else batch
    finally:
        module.trainer = attached


def _stream_splits(source: Any, spec: CustomOptions) -> dict[str, UserSplit]:
    """Divides each block of rows in the same seeded way, so the length need not be known."""
    names = [n for n, s in fractions(spec).items() for _ in range(max(1, round(s * _STREAM_BLOCK)))]
    names += ["train"] * (_STREAM_BLOCK - len(names))
    random.Random(spec.split_seed).shuffle(names)

    def keeps(name: str) -> Callable[[int], bool]:
        return lambda number: names[number % len(names)] == name

    watch = OrderWatch() if len(set(names)) > 1 else None
    return {n: StreamSplit(source, keeps(n), watch) for n in SPLITS if n in names}


def _first_rows(split: UserSplit, plan: Plan, rows: int) -> list[Any]:
    batches, seen = [], 0
    for raw, count, _ in split.raw_batches(plan):
        batches.append(raw)
        seen += count
        if seen >= rows:
            break
    return batches


def _dataset(split: Any) -> Any:
    dataset = getattr(getattr(split, "loader", split), "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def fingerprint(sizes: list[int | None], batches: list[Any]) -> str:
    """Returns a digest of the sizes and the first rows, since reading all could take hours."""
    digest = hashlib.sha256(repr(sizes).encode())
    for leaf in itertools.chain.from_iterable(map(tree_leaves, batches)):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            digest.update(leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
