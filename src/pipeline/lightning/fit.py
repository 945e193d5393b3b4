"""Sets up Lightning's Trainer for one run, and runs it."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy

from pipeline.data.custom.idle_trainer import quiet
from pipeline.errors import Interrupted, UserError
from pipeline.lightning.bridge import Bridge, Paused
from pipeline.lightning.checks import build_callbacks, uses_our_optimizer
from pipeline.lightning.feed import Feed
from pipeline.lightning.module import Supervised
from pipeline.lightning.plugins import (
    ClippingMixedPrecision,
    JournalLogger,
    NoProfiler,
    ShardedStrategy,
    cluster_environment,
)
from pipeline.models.check import BROADCAST
from pipeline.models.loss import build_loss
from pipeline.optim.build import build_optimizer, freeze
from pipeline.plugin.custom import Custom
from pipeline.plugin.data import Plan

if TYPE_CHECKING:
    from pipeline.lightning.specs import Lightning
    from pipeline.plugin.trainer import FitContext


def fit(spec: Lightning, context: FitContext) -> None:
    config, supervisor = context.config, context.supervisor
    module = _module(spec, context)
    is_own = not isinstance(module, Supervised)
    bridge = Bridge(context)
    plan = Plan(
        config.data.batch_size,
        training=True,
        shuffle=config.data.shuffle,
        seed=config.seed,
        epoch=supervisor.epoch,
        start=supervisor.position,
        world_size=spec.rank_count(),
    )
    with quiet():
        if is_own and not isinstance(config.data, Custom):  # It cannot know our targets' shape.
            warnings.filterwarnings("error", BROADCAST)
        trainer = _trainer(spec, context, module, bridge)
        feed = Feed(context.data.splits["train"], plan, trainer, is_own)
        bridge.attach(trainer, feed)
        runnable: Any = torch.compile(module) if is_own and spec.compile else module
        try:
            trainer.fit(runnable, feed)
        except (Paused, SystemExit) as stop:
            if isinstance(stop.__cause__, Interrupted):
                raise stop.__cause__ from None
            supervisor.signals.raise_if_received()
            raise
        except UserWarning as error:
            if not str(error).startswith(BROADCAST):
                raise
            raise UserError(
                f"{type(module).__name__}: {str(error).partition('. ')[0]}. Built-in data "
                "gives regression targets as [rows, targets]; give the outputs that shape."
            ) from error
        except RuntimeError as error:
            if "DataLoader worker" in str(error):  # Slurm signals every process of a job.
                supervisor.signals.raise_if_received()
            raise
    if spec.rank_count() > 1:
        torch.distributed.destroy_process_group()


def _module(spec: Lightning, context: FitContext) -> pl.LightningModule:
    config, model = context.config, context.model
    replace_optimizer = uses_our_optimizer(config, model)
    if replace_optimizer:
        freeze(config.optimizer, model)
    if not isinstance(model, pl.LightningModule):
        loss = build_loss(config.model, context.data.schema)
        return Supervised(model, loss, config.optimizer, spec.compile)
    if replace_optimizer:
        model.configure_optimizers = lambda: build_optimizer(config.optimizer, model)  # type: ignore[method-assign]
    return model


def _trainer(
    spec: Lightning, context: FitContext, module: pl.LightningModule, bridge: Bridge
) -> pl.Trainer:
    device, callbacks = spec.device_type(), build_callbacks(spec)
    plugins: list[Any] = []
    if spec.precision != "32-true":
        plugins.append(ClippingMixedPrecision(spec.precision, device))
    strategy: Any = "auto"
    if spec.rank_count() == 1:
        plugins.append(LightningEnvironment())
    elif spec.strategy == "fsdp":
        strategy = ShardedStrategy(cluster_environment=cluster_environment())
    else:
        find_unused = spec.strategy.endswith("true") or not module.automatic_optimization
        strategy = DDPStrategy(
            cluster_environment=cluster_environment(), find_unused_parameters=find_unused
        )
    logs_itself = callbacks or not isinstance(module, Supervised)
    return pl.Trainer(
        accelerator=device,
        devices=spec.devices if isinstance(spec.devices, list) else spec.process_count(),
        num_nodes=spec.num_nodes,
        strategy=strategy,
        plugins=plugins,
        # The supervisor stops the run; users' code may read these two.
        max_steps=(module.automatic_optimization and spec.max_steps) or -1,
        max_epochs=spec.epoch_limit or -1,
        accumulate_grad_batches=spec.accumulate_grad_batches,
        gradient_clip_val=spec.gradient_clip_val,
        gradient_clip_algorithm=spec.gradient_clip_algorithm if spec.gradient_clip_val else None,
        callbacks=[bridge, *callbacks],
        logger=JournalLogger(context.supervisor) if logs_itself else False,
        log_every_n_steps=context.config.tracking.log_every_n_steps,
        default_root_dir=context.path / "lightning",
        enable_checkpointing=any(isinstance(c, pl.callbacks.Checkpoint) for c in callbacks),
        enable_progress_bar=any(isinstance(c, pl.callbacks.ProgressBar) for c in callbacks),
        profiler=NoProfiler(),
        enable_model_summary=False,
        limit_val_batches=0,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
    )
