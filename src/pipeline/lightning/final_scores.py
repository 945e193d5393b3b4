"""Scores the kept model.

A user's module is tested by the Trainer that trained it, and its validation scores are those that
chose it. Only where that Trainer is gone, as under `pipeline eval`, does a new one score it.
"""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pipeline.compat import lightning as compat
from pipeline.data.randomness import set_random_state
from pipeline.lightning.evaluation import Collector, LoopEvaluator
from pipeline.lightning.extensions import build_callbacks, choose_package, silent_logger
from pipeline.lightning.kept import Session, session_of
from pipeline.lightning.module import Supervised
from pipeline.lightning.options import TrainerOptions
from pipeline.lightning.plugins import precision_plugin
from pipeline.lightning.trainer import attached, build_trainer, running
from pipeline.lightning.user_data import UserData
from pipeline.models.loss import build_loss
from pipeline.record.folder import RunFolder


def score(
    spec: TrainerOptions,
    evaluator: Any,
    model: torch.nn.Module,
    path: Path | None,
    plot: Path | None,
) -> dict[str, float]:
    """`path` is the run's folder. Without it, no callback or logger takes part."""
    if not isinstance(evaluator, LoopEvaluator) or evaluator.stage is None:
        return dict(evaluator.score(model, plot=plot))
    is_test = path is not None and evaluator.stage == "test"
    if not evaluator.is_own:
        scores = evaluator.score(model, plot=plot)
        if is_test and spec.callbacks:
            _run_on_new_trainer(spec, evaluator, model, path)
        named = {f"{evaluator.name}/{key}": v for key, v in scores.items() if key != "rows"}
        for logger in evaluator.loggers if is_test else ():
            logger.log_metrics(named)
            logger.finalize("success")
        return scores
    session = session_of(model)
    recorded = session.state.get("scores", {}).get(evaluator.name)
    if path is not None and recorded and not _code_has_changed(path, session.state["step"]):
        observer = session.observers.get((evaluator.name, session.state["step"]))
        if observer and plot:
            evaluator.score_outputs(observer.batches, plot)
        return dict(recorded)
    if is_test and session.trainer:
        return _test(spec, evaluator, session).scores(plot)
    return _run_on_new_trainer(spec, evaluator, model, path if is_test else None).scores(plot)


def _code_has_changed(path: Path, step: int) -> bool:
    """Whether a resume has brought other code since the scores of this step were taken."""
    return any(change["step"] >= step for change in RunFolder(path).read_result().code_changes)


def _test(spec: TrainerOptions, evaluator: LoopEvaluator, session: Session) -> Collector:
    """Does what `trainer.test(module, datamodule, ckpt_path="best")` does after `fit`."""
    trainer, module = session.trainer, session.module
    pl, checkpoint = compat.package_of(module), session.checkpoint()
    ours = [_collector(pl, evaluator)]
    if checkpoint is None:
        ours.append(_keeping_weights(pl, module))
    elif "unswapped_weights" in session.state:
        checkpoint["state_dict"] = session.state["unswapped_weights"]
    trainer.callbacks, trainer.limit_test_batches = [*ours, *trainer.callbacks], evaluator.limit
    trainer.strategy.checkpoint_io.offer(trainer, Path("kept"), checkpoint)
    set_random_state(session.random)
    with running(pl, spec, evaluator.config.seed, shows_warnings=True):
        _run_stage(trainer, module, evaluator, session.data)
    trainer.callbacks = [other for other in trainer.callbacks if other not in ours]
    if spec.precision == "bf16-true":
        module.float()
    session.restore()  # The test's hooks may have changed it.
    return ours[0]


def _run_on_new_trainer(
    spec: TrainerOptions, evaluator: LoopEvaluator, model: Any, path: Path | None
) -> Collector:
    config, module, data = evaluator.config, model, None
    callbacks, loggers = (build_callbacks(spec), evaluator.loggers) if path else ([], [])
    pl = choose_package(model, evaluator.data.datamodule, *callbacks, *loggers)
    collector = _collector(pl, evaluator)
    ours = [collector]
    if evaluator.is_own:
        ours.append(_keeping_weights(pl, module))
        data = session_of(model).open_data(config) if evaluator.reads_users_loaders else None
    else:
        loss = build_loss(config.model, evaluator.data.schema)
        module = compat.subclass(Supervised, pl.LightningModule)(model, loss, config.optimizer)
    device = next(model.parameters(), torch.empty(0)).device
    before = model.trainer if evaluator.is_own else None
    with (
        tempfile.TemporaryDirectory() as scratch,
        silent_logger(pl, before and before.logger) as silent,
        running(pl, spec, config.seed, shows_warnings=False),
    ):
        trainer = build_trainer(
            pl,
            spec,
            spec.root_dir(path) if path else Path(scratch),
            [*ours, *callbacks],
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            plugins=[
                precision_plugin(pl, spec.precision, device.type),
                pl.plugins.environments.LightningEnvironment(),
            ],
            logger=loggers or silent,
            limit_val_batches=evaluator.limit,
            limit_test_batches=evaluator.limit,
        )
        if before:
            compat.set_progress(trainer, before.current_epoch, before.global_step)
        _run_stage(trainer, module, evaluator, data)
    if before:
        model.trainer = before
    model.to(device)
    if spec.precision == "bf16-true":
        model.float()
    return collector


def _run_stage(trainer: Any, module: Any, evaluator: LoopEvaluator, data: UserData | None) -> None:
    is_test_stage = evaluator.stage == evaluator.spec.split == "test"
    if data and data.owner is not None and is_test_stage and evaluator.reads_whole_split:
        trainer.test(module, datamodule=data.datamodule, verbose=False)
        return
    loaders = evaluator.loaders(module, trainer.strategy.root_device, data)
    datamodule = data.datamodule if data else evaluator.data.datamodule
    # A feed over the data as it was loaded has called the DataModule's batch hooks itself.
    with attached(trainer, datamodule, with_batch_hooks=data is not None):
        getattr(trainer, str(evaluator.stage))(module, loaders, verbose=False)


def _collector(pl: Any, evaluator: LoopEvaluator) -> Collector:
    collector = compat.subclass(Collector, pl.Callback)(evaluator)
    collector.trusts_returned_loss = evaluator.config.origin.has_first_defaults
    return collector


def _keeping_weights(pl: Any, module: Any) -> Any:
    """A callback that puts the kept model back, since the module's `setup` may remake layers."""

    def begin(trainer: Any, _: Any) -> None:
        if compat.makes_layers_late(module):
            session_of(module).restore()
        if not trainer.optimizers:
            with suppress(Exception):  # Its hooks may read them; they may need the training data.
                trainer.strategy.setup_optimizers(trainer)

    return pl.callbacks.LambdaCallback(on_validation_start=begin, on_test_start=begin)
