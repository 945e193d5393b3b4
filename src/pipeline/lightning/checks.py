"""What the Lightning trainer refuses before a run exists."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytorch_lightning as pl
import torch

from pipeline.errors import UserError
from pipeline.optim.build import check_optimizer
from pipeline.plugin.custom import instantiate

if TYPE_CHECKING:
    from pipeline.lightning.specs import Lightning
    from pipeline.plugin.config import Config
    from pipeline.plugin.data import Data


def check_fit(spec: Lightning, config: Config, data: Data, model: torch.nn.Module) -> None:
    _check_devices(spec)
    _refuse_other_package(model, "model")
    build_callbacks(spec)
    if isinstance(model, pl.LightningModule):
        _check_own_module(spec, config, model)
    elif data.schema.task is None:
        raise UserError(
            "The data's batches are not (input, target) pairs of tensors. Return such pairs, "
            "or read the batches in a LightningModule of your own through model=custom."
        )
    if uses_our_optimizer(config, model):
        check_optimizer(
            config,
            model,
            accumulates=spec.accumulate_grad_batches > 1,
            scales_loss=spec.precision == "16-mixed",
            ranks=spec.rank_count(),
        )


def uses_our_optimizer(config: Config, model: torch.nn.Module) -> bool:
    inherited = pl.LightningModule.configure_optimizers
    has_own = getattr(type(model), "configure_optimizers", inherited) is not inherited
    return config.picked("optimizer") or not (isinstance(model, pl.LightningModule) and has_own)


def build_callbacks(spec: Lightning) -> list[pl.Callback]:
    nodes = list(spec.callbacks.values()) if isinstance(spec.callbacks, dict) else spec.callbacks
    callbacks: list[pl.Callback] = instantiate(nodes, "trainer.callbacks")
    for callback in callbacks:
        _refuse_other_package(callback, "trainer.callbacks")
        if not isinstance(callback, pl.Callback):
            raise UserError(
                f"trainer.callbacks: {callback!r} is not a Lightning callback. "
                "Write each as {_target_: module.Class}."
            )
    return callbacks


def _check_devices(spec: Lightning) -> None:
    device = spec.device_type()
    if device == "cpu" and isinstance(spec.devices, list):
        raise UserError("trainer.devices lists GPUs, but this run is on the CPU. Give a count.")
    if spec.process_count() == 0:
        raise UserError("trainer.devices is empty. Give a count, or GPU numbers.")
    present = torch.cuda.device_count() if device == "cuda" else 1
    needed = max(spec.devices) + 1 if isinstance(spec.devices, list) else spec.process_count()
    if device != "cpu" and needed > present:
        raise UserError(f"trainer.devices={spec.devices}, but there are only {present} GPU(s).")


def _refuse_other_package(value: object, key: str) -> None:
    if any(base.__module__.startswith("lightning.pytorch") for base in type(value).__mro__):
        raise UserError(
            f"{key}: {type(value).__name__} is written against `lightning.pytorch`, and this "
            "trainer runs `pytorch_lightning`, the same code under its other name. Change the "
            "import to `import pytorch_lightning as L` (or `as pl`)."
        )


def _check_own_module(spec: Lightning, config: Config, module: pl.LightningModule) -> None:
    if spec.strategy == "fsdp":
        raise UserError("trainer.strategy=fsdp does not apply to your own LightningModule.")
    if module.automatic_optimization:
        return
    refused = {
        "optimizer": config.picked("optimizer"),
        "scheduler": config.picked("scheduler"),
        "trainer.accumulate_grad_batches": spec.accumulate_grad_batches > 1,
        "trainer.gradient_clip_val": spec.gradient_clip_val,
    }
    if keys := [key for key, is_set in refused.items() if is_set]:
        raise UserError(f"{keys[0]} does not apply: {type(module).__name__} optimizes manually.")
