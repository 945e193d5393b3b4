"""A user's LightningModule outside Lightning's loops: when it is built, and when it is exported.

What the Lightning trainer refuses before a run exists.
"""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pipeline.components.data.custom.load import BATCH_HOOKS
from pipeline.components.data.randomness import get_random_state, set_random_state
from pipeline.components.optim.refusals import check_optimizer
from pipeline.components.trainers.lightning.kept import find_session
from pipeline.components.trainers.lightning.module import limited_count, loaders_of
from pipeline.components.trainers.lightning.options import (
    TrainerOptions,
    build_callbacks,
    build_loggers,
    choose_package,
    refuse_callbacks,
)
from pipeline.components.trainers.lightning.user_data import lightning_reads_loaders
from pipeline.core.compat import lightning as compat
from pipeline.core.compat.lightning import is_instance, makes_layers_late, overrides
from pipeline.core.console import warn
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config, flatten
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.data import Data, Plan
from pipeline.core.plugin.exporter import ExportContext


def prepare(module: Any, datamodule: Any) -> None:
    """For a module that `fit` will not set up. Some make their layers in `setup`."""
    if not compat.is_instance(module, "LightningModule"):
        return
    module.trainer = compat.idle_trainer(compat.package_of(module), datamodule)
    module.trainer.strategy.connect(module)
    random_state = get_random_state()
    # What needs the real Trainer is done in `fit`, which also shows any fault.
    with suppress(Exception):
        module.setup("fit")
        module.configure_model()
    set_random_state(random_state)


def write_checkpoint(context: ExportContext) -> Path:
    module: Any = context.model
    path = context.path / "model.ckpt"
    checkpoint = _kept_checkpoint(module)
    # A module that does not call save_hyperparameters would be built with its defaults.
    arguments = dict(module.hparams) or _plain_arguments(context)
    secret = [name for name, v in arguments.items() if context.config.hide(repr(v)) != repr(v)]
    if secret:
        warn(f"model.ckpt leaves out secrets: give load_from_checkpoint {', '.join(secret)}.")
        arguments |= {name: context.config.hide(str(arguments[name])) for name in secret}
    if secret or (arguments and not module.hparams):
        checkpoint["hyper_parameters"] = arguments
    torch.save(checkpoint, path)
    return path


def _kept_checkpoint(module: Any) -> dict[str, Any]:
    session = find_session(module)
    if session and session.unread:
        raise session.unread
    checkpoint = session.checkpoint() if session else None
    if checkpoint is None:  # A run of format 2 kept only the weights.
        trainer = compat.idle_trainer(compat.package_of(module))
        compat.set_progress(trainer, module.current_epoch, module.global_step)
        trainer.strategy.connect(module)
        checkpoint = compat.dump_checkpoint(trainer)
    # The callbacks' states hold this machine's paths, and loading a module does not read them.
    checkpoint.pop("callbacks", None)
    return checkpoint


def _plain_arguments(context: ExportContext) -> dict[str, Any]:
    spec = context.config.model
    if not isinstance(spec, Custom) or not spec.import_path.endswith(type(context.model).__name__):
        return {}
    return {
        name: value
        for name, value in spec.arguments.items()
        if not any(key.endswith(("_target_", "_args_")) for key in flatten({name: value}))
    }


def check_fit(spec: TrainerOptions, config: Config, data: Data, model: torch.nn.Module) -> None:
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
    if is_own := is_instance(model, "LightningModule"):
        _check_own_module(spec, config, model)
    else:
        _check_plain_data(data)
    if spec.precision == "bf16-true" and data.schema.categories:
        raise UserError(
            "trainer.precision=bf16-true would round the codes of this table's large category "
            "columns. Use bf16-mixed."
        )
    if not is_own and any(overrides(data.datamodule, hook) for hook in BATCH_HOOKS):
        warn("`predict` and the exports take rows as your DataModule's batch hooks return them.")
    has_layers = not makes_layers_late(model) or any(True for _ in model.parameters())
    if has_layers and not config.optimizer.from_model:
        scheduled = any(is_instance(c, "GradientAccumulationScheduler") for c in callbacks)
        check_optimizer(
            config,
            model,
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
    # Lightning knows the length of some loaders that do not tell it here.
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
    if keys := [key for key, is_set in refused.items() if is_set]:
        raise UserError(f"{keys[0]} does not apply: {name} optimizes manually.")
