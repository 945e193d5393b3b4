"""Sets up Lightning's Trainer for one run, and runs it."""

import os
import warnings
from typing import Any

import torch

from pipeline.compat import lightning as compat
from pipeline.data.custom.loaders import LoaderSplit
from pipeline.errors import UserError
from pipeline.lightning import state
from pipeline.lightning.bridge import Bridge
from pipeline.lightning.evaluation import LoopEvaluator, as_loaders
from pipeline.lightning.extensions import build_callbacks, build_loggers, choose_package
from pipeline.lightning.feed import TrainingFeed
from pipeline.lightning.module import Supervised, configure_update
from pipeline.lightning.options import TrainerOptions
from pipeline.lightning.plugins import JournalLogger, LoadedCheckpoint, precision_plugin
from pipeline.lightning.sharding import ShardedStrategy
from pipeline.lightning.trainer import attached, build_trainer, running
from pipeline.lightning.validation import Validation, loop_evaluators
from pipeline.models.check import BROADCAST
from pipeline.models.loss import build_loss
from pipeline.optim.build import freeze
from pipeline.plugin.custom import Custom, instantiate
from pipeline.plugin.data import Plan
from pipeline.plugin.trainer import FitContext


def fit(spec: TrainerOptions, context: FitContext) -> None:
    config, data, supervisor = context.config, context.data, context.supervisor
    folder = spec.root_dir(context.path)
    callbacks, loggers = build_callbacks(spec), build_loggers(spec, folder)
    pl = choose_package(context.model, data.datamodule, *callbacks, *loggers)
    module = _module(pl, spec, context)
    is_own = module is context.model
    has_hooks = is_own or bool(callbacks)

    saved = supervisor.resumed and state.upgraded(supervisor.resumed, pl.__version__)
    resume = state.Resume(saved, module, supervisor.epoch, has_hooks) if saved else None
    # Ranks must agree on the order, and a run of format 1 goes on as it began.
    stock = is_own and isinstance(data.splits["train"], LoaderSplit) and spec.rank_count() == 1
    stock = stock and (not saved or bool(saved.get("order")))
    validation = None
    if loop_evaluators(context):
        validation = compat.subclass(Validation, pl.Callback)(context, stock=stock)
    bridge = compat.subclass(Bridge, pl.Callback)(spec, context, validation, resume)
    bridge.loggers = [] if is_own or spec.fast_dev_run else loggers
    if has_hooks:
        journal = compat.subclass(JournalLogger, pl.loggers.Logger)
        bridge.journal = journal(supervisor, folder, list(context.evaluators))
        bridge.journal.is_muted = resume is not None
    for evaluator in context.evaluators.values():
        if isinstance(evaluator, LoopEvaluator) and not spec.fast_dev_run:
            evaluator.loggers = loggers

    options = _devices(pl, spec, module) | _loops(spec, context, module, validation)
    path, checkpoint = context.path / "checkpoints", None
    if resume and has_hooks:
        checkpoint = resume.for_lightning()
        reader = compat.subclass(LoadedCheckpoint, pl.plugins.TorchCheckpointIO)
        options["plugins"].append(reader(path, checkpoint))
    with running(pl):
        trainer = bridge.trainer = build_trainer(
            pl,
            spec,
            folder,
            [bridge, *filter(None, [validation]), *callbacks],
            logger=[*loggers, *filter(None, [bridge.journal])] or False,
            **options,
        )
        bridge.feed = _training_feed(spec, context, trainer, is_own, stock)
        bridge.feed.between_batches = bridge.between_batches
        if saved:
            compat.set_progress(trainer, supervisor.epoch, saved["checkpoint"]["global_step"])
            bridge.feed.restore_order(saved.get("order", {}))
        validation_loaders = None
        if validation and validation.main:
            validation.feeds = validation.main.feeds(trainer.strategy.root_device, stock)
            validation_loaders = as_loaders(validation.feeds)
        compat.start_from(trainer, path if checkpoint else None)
        if is_own and not isinstance(config.data, Custom):  # It cannot know our targets' shape.
            warnings.filterwarnings("error", BROADCAST)
        runnable = torch.compile(module) if is_own and spec.compile else module
        try:
            with attached(trainer, data.datamodule):
                trainer.fit(runnable, bridge.feed, validation_loaders)
        except UserWarning as warning:
            if not str(warning).startswith(BROADCAST):
                raise
            raise UserError(
                f"{type(module).__name__}: {str(warning).partition('. ')[0]}. Built-in data "
                "gives regression targets as [rows, targets]; give the outputs that shape."
            ) from warning
        bridge.finish()
    if spec.rank_count() > 1:
        torch.distributed.destroy_process_group()


def _module(pl: Any, spec: TrainerOptions, context: FitContext) -> Any:
    optimizer = context.config.optimizer
    model: Any = context.model
    if not optimizer.from_model:
        freeze(optimizer, model)
    if not compat.is_instance(model, "LightningModule"):
        loss = build_loss(context.config.model, context.data.schema)
        return compat.subclass(Supervised, pl.LightningModule)(model, loss, optimizer, spec.compile)
    if not optimizer.from_model:
        model.configure_optimizers = lambda: configure_update(model, model, optimizer)
    return model


def _training_feed(
    spec: TrainerOptions, context: FitContext, trainer: Any, is_own: bool, stock: bool
) -> TrainingFeed:
    config, split = context.config, context.data.splits["train"]
    if spec.overfit_batches and isinstance(split, LoaderSplit):
        split = split.unshuffled()
    plan = Plan(
        config.data.batch_size,
        training=True,
        shuffle=config.data.shuffle and not spec.overfit_batches,
        seed=config.seed,
        epoch=context.supervisor.epoch,
        start=context.supervisor.position,
        world_size=spec.rank_count(),
    )
    return TrainingFeed(split, plan, trainer, raw=is_own, stock=stock)


def _devices(pl: Any, spec: TrainerOptions, module: Any) -> dict[str, Any]:
    device, environments = spec.device_type(), pl.plugins.environments
    plugins = [precision_plugin(pl, spec.precision, device)]
    strategy: Any = "auto"
    if spec.rank_count() == 1:
        plugins.append(environments.LightningEnvironment())
    else:
        # Both say that the ranks exist already, so Lightning never replays the command line.
        by_torch = "RANK" in os.environ
        cluster = (
            environments.TorchElasticEnvironment()
            if by_torch
            else environments.SLURMEnvironment(auto_requeue=False)
        )
        ddp = pl.strategies.DDPStrategy
        unused = spec.strategy.endswith("true") or not module.automatic_optimization
        strategy = (compat.subclass(ShardedStrategy, ddp) if spec.is_sharded() else ddp)(
            cluster_environment=cluster, find_unused_parameters=unused
        )
    return {
        "accelerator": device,
        "devices": spec.gpu_numbers() or spec.process_count(),
        "num_nodes": spec.num_nodes,
        "strategy": strategy,
        "plugins": plugins,
        "sync_batchnorm": spec.sync_batchnorm,
    }


def _loops(
    spec: TrainerOptions, context: FitContext, module: Any, validation: Validation | None
) -> dict[str, Any]:
    main, sanity_steps = validation and validation.main, spec.num_sanity_val_steps
    if sanity_steps is None:
        sanity_steps = (
            2 if module is context.model and isinstance(context.config.data, Custom) else 0
        )
    options = {
        # The supervisor counts a manual step as one update, however many optimizers it steps.
        "max_steps": (module.automatic_optimization and spec.max_steps) or -1,
        "min_epochs": spec.min_epochs,
        "accumulate_grad_batches": spec.accumulate_grad_batches,
        "gradient_clip_val": spec.gradient_clip_val,
        "gradient_clip_algorithm": spec.gradient_clip_algorithm if spec.gradient_clip_val else None,
        "log_every_n_steps": context.config.tracking.log_every_n_steps,
        "detect_anomaly": spec.detect_anomaly,
        "fast_dev_run": spec.fast_dev_run,
        "overfit_batches": spec.overfit_batches,
        "limit_train_batches": spec.batch_limit("train"),
        "limit_val_batches": main.limit if main else 0,
        "num_sanity_val_steps": 0 if context.supervisor.resumed else sanity_steps,
        "check_val_every_n_epoch": spec.check_val_every_n_epoch,
        "val_check_interval": spec.val_check_interval,
    }
    if main and (every := main.spec.every_n_steps):
        options |= {"check_val_every_n_epoch": None, "val_check_interval": every}
    if spec.profiler:
        options["profiler"] = instantiate(spec.profiler, "trainer.profiler")
    return options
