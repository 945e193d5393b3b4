"""Refuses settings, data and modules that the Lightning trainer cannot train correctly."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pipeline.components.optim.refusals import check_optimizer
from pipeline.components.optim.roles import Setup
from pipeline.components.trainers.lightning.module import limited_count, loaders_of
from pipeline.components.trainers.lightning.options import (
    TrainerOptions,
    build_callbacks,
    build_loggers,
    choose_package,
    refuse_callbacks,
)
from pipeline.components.trainers.lightning.user_data import lightning_reads_loaders
from pipeline.core.compat.lightning import is_instance, makes_layers_late, overrides
from pipeline.core.console import warn, warn_once
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.data import Data, Plan


def check_fit(spec: TrainerOptions, config: Config, data: Data, model: torch.nn.Module) -> None:
    """Runs every check that can be made before the run's folder exists."""
    _check_devices(spec)
    _check_batch_counts(spec, config, data, model)
    if spec.reload_dataloaders_every_n_epochs and not lightning_reads_loaders(config, data, model):
        raise UserError(
            "trainer.reload_dataloaders_every_n_epochs needs your own LightningModule and loaders."
        )
    callbacks = build_callbacks(spec)
    with tempfile.TemporaryDirectory() as folder:
        choose_package(model, data.datamodule, *callbacks, *build_loggers(spec, Path(folder)))
    refuse_callbacks(spec, callbacks)
    is_own = is_instance(model, "LightningModule")
    if is_own:
        _check_own_module(spec, config, model)
    else:
        _check_plain_data(data)
    if spec.precision == "bf16-true" and data.schema.categories:
        raise UserError(
            "trainer.precision=bf16-true would round the codes of this table's large category "
            "columns. Use bf16-mixed."
        )
    has_layers = not makes_layers_late(model) or any(True for _ in model.parameters())
    if has_layers and not config.optimizer.from_model:
        scheduled = any(is_instance(c, "GradientAccumulationScheduler") for c in callbacks)
        check_optimizer(
            config,
            Setup.of(config, model, data.schema, data.sample),
            accumulates=spec.accumulate_grad_batches > 1 or scheduled,
            scales_loss=spec.precision == "16-mixed",
            ranks=spec.rank_count(),
            own_backward=is_own,
        )


def _check_devices(spec: TrainerOptions) -> None:
    device = spec.device_type()
    if device == "cpu" and isinstance(spec.devices, list):
        raise UserError("trainer.devices lists GPUs, but this run is on the CPU. Give a count.")
    if spec.process_count() == 0:
        raise UserError("trainer.devices is empty. Give a count, or GPU numbers.")
    present = torch.cuda.device_count() if device == "cuda" else 1
    needed = max(spec.devices) + 1 if isinstance(spec.devices, list) else spec.process_count()
    if device != "cpu" and needed > present:
        raise UserError(f"trainer.devices={spec.devices}, but there are only {present} GPU(s).")
    if spec.sync_batchnorm and spec.rank_count() > 1 and (device != "cuda" or spec.is_sharded()):
        raise UserError("trainer.sync_batchnorm needs CUDA GPUs and trainer.strategy=ddp.")


def _check_batch_counts(spec: TrainerOptions, config: Config, data: Data, model: Any) -> None:
    plan = Plan(config.data.batch_size, world_size=spec.rank_count())
    split, batches = data.splits["train"], None
    # Where only Lightning can find a loader's length, Lightning checks the limit.
    if split.batch_count(plan) is not None or not lightning_reads_loaders(config, data, model):
        batches = limited_count(split, plan, spec.batch_limit("train"), "training")
    interval = spec.val_check_interval
    if interval == 0:
        raise UserError("trainer.val_check_interval must be above 0.")
    too_long = isinstance(interval, int) and batches is not None and interval > batches
    if too_long and spec.check_val_every_n_epoch and not spec.fast_dev_run:
        raise UserError(
            f"trainer.val_check_interval={interval}, but an epoch has {batches} batches. "
            "To count across epochs, add trainer.check_val_every_n_epoch=null."
        )


def _check_plain_data(data: Data) -> None:
    fix = "or read them in a LightningModule of your own through model=custom."
    if data.schema.task is None:
        raise UserError(
            f"The data's batches are not (input, target) pairs of tensors. Return such pairs, {fix}"
        )
    for name, split in data.splits.items():
        if len(loaders_of(split)) > 1:
            raise UserError(f"The data has several {name} loaders. Return one, {fix}")


def _check_own_module(spec: TrainerOptions, config: Config, module: Any) -> None:
    name = type(module).__name__
    if spec.strategy == "fsdp":
        raise UserError("trainer.strategy=fsdp does not apply to your own LightningModule.")
    if overrides(module, "train_dataloader") and not isinstance(config.data, Custom):
        fix = f"add data=custom data._target_={type(module).__module__}.{name}"
        if not (config.picked("data") or config.origin.has_first_defaults):
            raise UserError(
                f"{name} has a train_dataloader, but no data was chosen. To train on it, {fix}. "
                f"Or choose other data, such as data={config.data.name}."
            )
        warn(f"{name} trains on data={config.data.name}, not on its own loader. For that, {fix}.")
    if module.automatic_optimization:
        return
    refused = {
        "optimizer": not config.optimizer.from_model,
        "scheduler": config.picked("scheduler"),
        "trainer.accumulate_grad_batches": spec.accumulate_grad_batches > 1,
        "trainer.gradient_clip_val": spec.gradient_clip_val,
    }
    for key, is_set in refused.items():
        if is_set:
            raise UserError(f"{key} does not apply: {name} optimizes manually.")


def check_none_left_out(model: Any, optimizers: Sequence[Any], is_legacy: bool) -> None:
    """Stops the run if a layer was unfrozen that no optimizer holds. An old run gets a warning."""
    held = {
        param for each in optimizers for group in each.param_groups for param in group["params"]
    }
    for name, param in model.named_parameters():
        if param.requires_grad and param not in held:
            problem = (
                f"{name} was unfrozen during training, but did not train: the optimizer holds "
                "only what was trainable at the start. Release layers with Lightning's "
                "BaseFinetuning, or use your module's own configure_optimizers."
            )
            if not is_legacy:
                raise UserError(problem)
            warn_once(problem)
            return
