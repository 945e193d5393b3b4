"""Sets up Lightning's Trainer for one run, and runs it."""

import os
import warnings
from typing import Any

import torch

from pipeline.components.data.custom.hidden_state import warn_unless_fresh_each_epoch
from pipeline.components.data.custom.loaders import LoaderSplit
from pipeline.components.data.custom.splits import UserSplit
from pipeline.components.data.randomness import get_random_state
from pipeline.components.models.check import BROADCAST
from pipeline.components.models.loss import build_loss
from pipeline.components.optim.build import freeze
from pipeline.components.optim.roles import Setup
from pipeline.components.trainers.budget import EpochSize, epoch_size, last_step_by_examples
from pipeline.components.trainers.forking import skipped_rows
from pipeline.components.trainers.lightning import state
from pipeline.components.trainers.lightning.bridge import Bridge, counts_optimizer_steps
from pipeline.components.trainers.lightning.evaluation import LoopEvaluator
from pipeline.components.trainers.lightning.kept import Session
from pipeline.components.trainers.lightning.logs import Logs, default_logger
from pipeline.components.trainers.lightning.module import Supervised, TrainingFeed, configure_update
from pipeline.components.trainers.lightning.optimization import Optimization
from pipeline.components.trainers.lightning.options import (
    TrainerOptions,
    build_callbacks,
    build_loggers,
    choose_package,
)
from pipeline.components.trainers.lightning.replay import Replay, from_format_2
from pipeline.components.trainers.lightning.trainer import (
    LoadedCheckpoint,
    ShardedStrategy,
    attached,
    build_trainer,
    precision_plugin,
    running,
)
from pipeline.components.trainers.lightning.user_data import UserData, lightning_reads_loaders
from pipeline.components.trainers.lightning.validation import (
    MAIN_SPEC,
    ValidationCallback,
    loop_evaluators,
)
from pipeline.core.compat import lightning as compat
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import Custom, instantiate
from pipeline.core.plugin.data import Data, Plan
from pipeline.core.plugin.trainer import FitContext


def fit(spec: TrainerOptions, context: FitContext) -> None:
    config, data, supervisor = context.config, context.data, context.supervisor
    folder = spec.root_dir(context.path)
    callbacks, loggers = build_callbacks(spec), build_loggers(spec, folder)
    pl = choose_package(context.model, data.datamodule, *callbacks, *loggers)
    module = _module(pl, spec, context)
    is_own = module is context.model
    has_hooks = is_own or bool(callbacks)

    saved = supervisor.resumed and state.upgraded(supervisor.resumed, pl.__version__)
    resume = state.Resume(saved, module, supervisor, has_hooks) if saved else None
    user_data = _user_data(context, saved) if is_own else None
    for evaluator in context.evaluators.values():
        if isinstance(evaluator, LoopEvaluator) and not spec.fast_dev_run:
            evaluator.loggers = loggers
    session = Session(config, module, get_random_state(), user_data) if is_own else None

    size, step_limit = None, spec.max_steps
    if spec.max_examples:
        size = _known_epoch_size(spec, config, data, user_data is not None, callbacks)
        by_examples = last_step_by_examples(spec, size, supervisor)
        step_limit = min(filter(None, [spec.max_steps, by_examples]), default=None)

    options = _devices(pl, spec, module) | _loops(spec, context, module, step_limit)
    reader = compat.subclass(LoadedCheckpoint, pl.plugins.TorchCheckpointIO)()
    options["plugins"].append(reader)
    with running(pl, spec, config.seed, shows_warnings=has_hooks):
        trainer = build_trainer(
            pl,
            spec,
            folder,
            callbacks,
            logger=loggers or (has_hooks and default_logger(pl, folder)),
            use_distributed_sampler=user_data is not None,
            **options,
        )
        # Hyperparameters may hold secrets, so only a logger that was asked for gets them.
        if not loggers:
            compat.withhold_hyperparameters(trainer)
        logs = Logs(trainer, context, [] if spec.fast_dev_run else loggers)
        validation = compat.subclass(ValidationCallback, pl.Callback)(context, user_data, logs)
        optimization = Optimization(trainer, context, step_limit)
        bridge = compat.subclass(Bridge, pl.Callback)(
            spec, context, trainer, optimization, validation, resume
        )
        bridge.epoch_size = size
        compat.watch_epoch_loop(trainer, bridge.begin_pass, bridge.between_batches)
        if saved:
            _require_steps_left(trainer, saved["checkpoint"]["global_step"])
            compat.set_progress(trainer, supervisor.epoch, saved["checkpoint"]["global_step"])
        checkpoint = resume.for_lightning() if resume and has_hooks else None
        reader.offer(trainer, context.path / "checkpoints", checkpoint)
        runnable = torch.compile(module) if is_own and spec.compile else module
        if user_data is None:
            _fit_on_feeds(bridge, runnable)
        else:
            _fit_on_users_loaders(bridge, runnable, user_data, saved)
        random_state = get_random_state()
        bridge.finish()
    logs.close()
    if spec.rank_count() > 1:
        torch.distributed.destroy_process_group()
    elif session:
        trainer.callbacks = [other for other in trainer.callbacks if other not in bridge.ours]
        session.trainer, session.random = trainer, random_state
        session.usual_by_step = validation.usual_by_step


def _known_epoch_size(
    spec: TrainerOptions, config: Config, data: Data, on_loaders: bool, callbacks: list[Any]
) -> EpochSize | None:
    """Returns None unless every epoch has batches and updates of the same, known sizes."""
    split, plan = data.splits["train"], Plan(config.data.batch_size, world_size=spec.rank_count())
    varies = any(compat.is_instance(c, "GradientAccumulationScheduler") for c in callbacks)
    size = epoch_size(split, plan, pads_ranks=on_loaders)
    if size is None or varies or spec.reload_dataloaders_every_n_epochs:
        return None
    limit = spec.batch_limit("train")
    batches = limit if isinstance(limit, int) else int(size.batches * limit)
    rows = min(size.rows, batches * size.batch_rows)
    return EpochSize(rows, size.batch_rows, spec.accumulate_grad_batches) if rows else None


def _user_data(context: FitContext, saved: dict[str, Any] | None) -> UserData | None:
    """Returns None if the batches come from a feed, as they do for a run that began on one."""
    began_on_feed = saved and not (saved.get("loaders") or saved.get("order"))
    if began_on_feed or not lightning_reads_loaders(context.config, context.data, context.model):
        return None
    return UserData(context.config, context.model, state.is_legacy(saved))


def _fit_on_users_loaders(
    bridge: Bridge, module: Any, data: UserData, saved: dict[str, Any] | None
) -> None:
    trainer, loaders_state = bridge.trainer, saved.get("loaders") if saved else None
    if saved and not loaders_state:
        assert data.legacy_split
        loaders_state = from_format_2(saved["order"], data.legacy_split, bridge.supervisor.position)
    replay = bridge.replay = compat.subclass(Replay, compat.package_of(trainer).Callback)(
        trainer, loaders_state, bridge.supervisor.position, bridge.data_watch
    )
    bridge.ours.append(replay)
    trainer.callbacks = [*bridge.ours, *trainer.callbacks]
    bridge.validation.leaving_no_trace = replay.leaving_no_trace
    compat.prepare_loaders(trainer, replay.on_loader_taken)
    if data.owner is not None:
        trainer.fit(module, datamodule=data.datamodule)
        return
    with attached(trainer, data.datamodule, with_batch_hooks=True):
        trainer.fit(module, data.loaders["train"], data.loaders.get("validation"))


def _fit_on_feeds(bridge: Bridge, module: Any) -> None:
    trainer, context = bridge.trainer, bridge.context
    bridge.feed = _training_feed(bridge.spec, context, trainer, bridge.is_own)
    trainer.callbacks = [*bridge.ours, *trainer.callbacks]
    for split in context.data.splits.values():
        if isinstance(split, UserSplit):
            bridge.data_watch.add(getattr(split, "loader", split))
    main = bridge.validation.main
    validation_feeds = main.loaders(module, trainer.strategy.root_device, None) if main else None
    if bridge.is_own and not isinstance(context.config.data, Custom):
        # A module that expects targets of another shape would silently train on a wrong loss.
        warnings.filterwarnings("error", BROADCAST)
    try:
        with attached(trainer, context.data.datamodule, with_batch_hooks=False):
            trainer.fit(module, bridge.feed, validation_feeds)
    except UserWarning as warning:
        if not str(warning).startswith(BROADCAST):
            raise
        raise UserError(
            f"{type(context.model).__name__}: {str(warning).partition('. ')[0]}. Built-in data "
            "gives regression targets as [rows, targets]; give the outputs that shape."
        ) from warning


def _require_steps_left(trainer: Any, done: int) -> None:
    if 0 < trainer.max_steps <= done:
        raise UserError(
            f"trainer.max_steps={trainer.max_steps} is reached already: the optimizers have made "
            f"{done:,} steps. Raise it to go on."
        )


def _module(pl: Any, spec: TrainerOptions, context: FitContext) -> Any:
    """Returns the LightningModule to fit: the user's own, or ours around a plain network."""
    optimizer = context.config.optimizer
    model: Any = context.model
    setup = Setup.of(context.config, model, context.data.schema, context.data.sample)
    if not optimizer.from_model and not compat.makes_layers_late(model):
        freeze(optimizer, setup)
    if not compat.is_instance(model, "LightningModule"):
        loss = build_loss(context.config.model, context.data.schema)
        supervised = compat.subclass(Supervised, pl.LightningModule)
        return supervised(model, loss, optimizer, spec.compile, setup)
    if not optimizer.from_model:

        def configure_optimizers() -> Any:
            if compat.makes_layers_late(model):
                freeze(optimizer, setup)
            return configure_update(model, optimizer, setup)

        model.configure_optimizers = configure_optimizers
    return model


def _training_feed(
    spec: TrainerOptions, context: FitContext, trainer: Any, is_own: bool
) -> TrainingFeed:
    config, split = context.config, context.data.splits["train"]
    if spec.overfit_batches and isinstance(split, LoaderSplit):
        split = split.unshuffled()
    if context.supervisor.resumed and isinstance(split, LoaderSplit):
        warn_unless_fresh_each_epoch(getattr(split.loader, "flattened", [split.loader]))
    plan = Plan(
        config.data.batch_size,
        training=True,
        shuffle=config.data.shuffle and not spec.overfit_batches,
        seed=config.seed,
        epoch=context.supervisor.epoch,
        start=context.supervisor.position,
        skipped_rows=skipped_rows(context.supervisor),
        world_size=spec.rank_count(),
    )
    return TrainingFeed(split, plan, trainer, raw=is_own)


def _devices(pl: Any, spec: TrainerOptions, module: Any) -> dict[str, Any]:
    """Returns the Trainer's arguments for devices, precision and ranks."""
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
    spec: TrainerOptions, context: FitContext, module: Any, step_limit: int | None
) -> dict[str, Any]:
    """Returns the Trainer's arguments for the training and validation loops."""
    main, sanity_steps = loop_evaluators(context).get(MAIN_SPEC), spec.num_sanity_val_steps
    if sanity_steps is None:
        is_all_own = module is context.model and isinstance(context.config.data, Custom)
        sanity_steps = 2 if is_all_own else 0
    if not module.automatic_optimization:  # Lightning then counts each optimizer's steps.
        step_limit = spec.max_steps if counts_optimizer_steps(context) else None
    options = {
        "max_steps": step_limit or -1,
        "min_epochs": spec.min_epochs,
        "reload_dataloaders_every_n_epochs": spec.reload_dataloaders_every_n_epochs,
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
    if main and main.spec.every_n_steps:
        options |= {"check_val_every_n_epoch": None, "val_check_interval": main.spec.every_n_steps}
    if spec.profiler:
        options["profiler"] = instantiate(spec.profiler, "trainer.profiler")
    return options
