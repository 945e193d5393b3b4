"""Reads a DataModule outside Lightning's loops: to describe it, and to feed a built-in model."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from pipeline.compat.lightning import (
    idle_trainer,
    is_sequential,
    overrides,
    package_of,
    set_progress,
)
from pipeline.data.custom.loaders import LoaderSplit
from pipeline.data.custom.splits import UserSplit
from pipeline.plugin.data import DataSpec, Plan

LOADER_METHODS = {
    "train": "train_dataloader",
    "validation": "val_dataloader",
    "test": "test_dataloader",
}
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def module_splits(module: Any, spec: DataSpec) -> dict[str, UserSplit]:
    pl = package_of(module)
    module.trainer = trainer = idle_trainer(pl, module)
    # A LightningModule's own hooks are called by Lightning.
    has_hooks = any(overrides(module, hook) for hook in BATCH_HOOKS)
    has_hooks = has_hooks and not isinstance(module, torch.nn.Module)
    if overrides(module, "prepare_data"):
        module.prepare_data()
    splits: dict[str, UserSplit] = {}
    for name, method in LOADER_METHODS.items():
        if not overrides(module, method) or (name != "train" and not getattr(spec, name)):
            continue
        if name != "validation" and overrides(module, "setup"):
            module.setup("fit" if name == "train" else "test")
        hooks = functools.partial(_through_hooks, module, trainer, name)
        parts = [
            LoaderSplit(loader, functools.partial(hooks, index) if has_hooks else None)
            for index, loader in enumerate(as_list(pl, getattr(module, method)(), name))
        ]
        if parts:
            splits[name], parts[0].further = parts[0], parts[1:]
    return splits


def as_list(pl: Any, given: Any, split: str) -> list[Any]:
    """Lightning combines several training loaders into one, and reads any others in turn."""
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
    setattr(
        idle, "training" if plan.training else "testing" if split == "test" else "validating", True
    )
    device, attached, module.trainer = torch.device(plan.device), module.trainer, idle
    try:
        batch = module.on_before_batch_transfer(batch, index) if before else batch
        if transfer or after:
            batch = module.transfer_batch_to_device(batch, device, index)
        return module.on_after_batch_transfer(batch, index) if after else batch
    finally:
        module.trainer = attached
