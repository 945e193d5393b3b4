"""Scores the kept weights through `Trainer.validate` and `Trainer.test`."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pipeline.compat import lightning as compat
from pipeline.lightning.evaluation import Collector, LoopEvaluator, as_loaders
from pipeline.lightning.extensions import build_callbacks, choose_package
from pipeline.lightning.module import Supervised
from pipeline.lightning.options import TrainerOptions
from pipeline.lightning.plugins import precision_plugin
from pipeline.lightning.trainer import attached, build_trainer, running
from pipeline.models.loss import build_loss


def score(
    spec: TrainerOptions,
    evaluator: Any,
    model: torch.nn.Module,
    path: Path | None,
    plot: Path | None,
) -> dict[str, float]:
    """`path` is the run's folder. Without it, no callback or logger takes part."""
    scores: dict[str, float] = evaluator.score(model, plot=plot)
    if not isinstance(evaluator, LoopEvaluator) or evaluator.stage is None:
        return scores
    is_test = path is not None and evaluator.stage == "test"
    callbacks = build_callbacks(spec) if is_test else []
    loggers = evaluator.loggers if is_test else []
    if evaluator.is_own or callbacks:
        with tempfile.TemporaryDirectory() as scratch:
            folder = spec.root_dir(path) if path else Path(scratch)
            own = _run_loop(spec, evaluator, model, folder, callbacks, loggers)
        if evaluator.is_own:
            return scores | own
    for logger in loggers:
        logger.log_metrics({f"{evaluator.name}/{k}": v for k, v in scores.items() if k != "rows"})
        logger.finalize("success")
    return scores


def _run_loop(
    spec: TrainerOptions,
    evaluator: LoopEvaluator,
    model: Any,
    folder: Path,
    callbacks: list[Any],
    loggers: list[Any],
) -> dict[str, float]:
    config, data, module = evaluator.config, evaluator.data, model
    pl = choose_package(model, data.datamodule, *callbacks, *loggers)
    if not evaluator.is_own:
        loss = build_loss(config.model, data.schema)
        module = compat.subclass(Supervised, pl.LightningModule)(model, loss, config.optimizer)
    device = next(model.parameters(), torch.empty(0)).device
    idle, weights = model.trainer if evaluator.is_own else None, module.state_dict()
    collector = compat.subclass(Collector, pl.Callback)(evaluator.feeds(device, evaluator.is_own))
    collector.trusts_returned_loss = config.origin.has_first_defaults

    def begin(trainer: Any, _: Any) -> None:
        if idle:
            module.load_state_dict(weights, strict=False)  # Its `setup` may have made layers anew.
            compat.use_batch_hooks(trainer, data.datamodule)
            with suppress(Exception):  # Its hooks may read them; they may need the training data.
                trainer.strategy.setup_optimizers(trainer)

    start = pl.callbacks.LambdaCallback(on_validation_start=begin, on_test_start=begin)
    with running(pl):
        trainer = build_trainer(
            pl,
            spec,
            folder,
            [collector, start, *callbacks],
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            plugins=[
                precision_plugin(pl, spec.precision, device.type),
                pl.plugins.environments.LightningEnvironment(),
            ],
            logger=loggers or pl.loggers.logger.DummyLogger(),
            limit_val_batches=evaluator.limit,
            limit_test_batches=evaluator.limit,
        )
        if idle:
            compat.set_progress(trainer, idle.current_epoch, idle.global_step)
        with attached(trainer, data.datamodule):
            getattr(trainer, str(evaluator.stage))(
                module, as_loaders(collector.feeds), verbose=False
            )
    if idle:
        model.trainer = idle
    model.to(device)
    if spec.precision == "bf16-true":
        model.float()
    return collector.scores()
