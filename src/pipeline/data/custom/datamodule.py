"""Takes the loaders and the batch hooks of a LightningDataModule, or of a LightningModule."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from lightning_fabric.utilities import move_data_to_device
from torch.utils.data import DataLoader

from pipeline.data.custom.idle_trainer import idle_trainer, in_stage, wind
from pipeline.data.custom.splits import LoaderSplit, UserSplit
from pipeline.errors import UserError
from pipeline.plugin.data import DataSpec, Plan

LOADER_METHODS = {
    "train": "train_dataloader",
    "validation": "val_dataloader",
    "test": "test_dataloader",
}
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def module_splits(module: Any, spec: DataSpec) -> dict[str, UserSplit]:
    overrides = functools.partial(_overrides, module)
    module.trainer = idle_trainer(module)
    # A LightningModule's own hooks are called by Lightning.
    has_hooks = any(map(overrides, BATCH_HOOKS)) and not isinstance(module, torch.nn.Module)
    if overrides("prepare_data"):
        module.prepare_data()
    splits: dict[str, UserSplit] = {}
    for name, method in LOADER_METHODS.items():
        if not overrides(method) or (name != "train" and not getattr(spec, name)):
            continue
        if name != "validation" and overrides("setup"):
            module.setup("fit" if name == "train" else "test")
        loader = getattr(module, method)()
        if isinstance(loader, list | tuple) and len(loader) == 1:
            loader = loader[0]
        members = loader.values() if isinstance(loader, Mapping) else loader
        if isinstance(loader, list | tuple | Mapping) and any(
            isinstance(member, DataLoader) for member in members
        ):
            raise UserError(f"{method} returns several loaders. Return one, or a CombinedLoader.")
        if loader is not None:
            hooks = functools.partial(_through_hooks, module, name) if has_hooks else None
            splits[name] = LoaderSplit(loader, hooks)
    return splits


def _overrides(module: Any, method: str) -> bool:
    home = getattr(getattr(module, method, None), "__module__", "lightning.")
    return not home.startswith(("lightning.", "pytorch_lightning.core.hooks"))


def _through_hooks(module: Any, split: str, batch: Any, plan: Plan) -> Any:
    before, transfer, after = (_overrides(module, hook) for hook in BATCH_HOOKS)
    stage = "training" if plan.training else "test" if split == "test" else "validation"
    wind(module.trainer, plan.epoch)
    device = torch.device(plan.device)
    with in_stage(module.trainer, stage):
        batch = module.on_before_batch_transfer(batch, 0) if before else batch
        if transfer:
            batch = module.transfer_batch_to_device(batch, device, 0)
        elif after:
            batch = move_data_to_device(batch, device)
        return module.on_after_batch_transfer(batch, 0) if after else batch
