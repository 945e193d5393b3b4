"""A Trainer that never trains, for users' code that reads `self.trainer` outside `fit`."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
from lightning_fabric.plugins.environments.lightning import LightningEnvironment
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.trainer.states import RunningStage


def idle_trainer(datamodule: Any = None) -> pl.Trainer:
    with quiet():
        trainer: Any = pl.Trainer(
            accelerator="cpu",
            plugins=[LightningEnvironment()],
            logger=DummyLogger(),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    trainer.datamodule = datamodule
    return trainer  # type: ignore[no-any-return]


def wind(trainer: Any, epoch: int, step: int = 0) -> None:
    """Sets what `current_epoch` and `global_step` give."""
    epochs = trainer.fit_loop.epoch_progress.current
    epochs.processed = epochs.completed = epoch
    loop = trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop.manual_optimization.optim_step_progress.total.completed = step


@contextmanager
def in_stage(trainer: pl.Trainer, stage: str) -> Iterator[None]:
    """Sets which of `training`, `validating` and `testing` is true, from a step's name."""
    name = {"training": "train", "validation": "validate"}.get(stage, stage)
    before, trainer.state.stage = trainer.state.stage, RunningStage(name)
    try:
        yield
    finally:
        trainer.state.stage = before


@contextmanager
def quiet() -> Iterator[None]:
    """Lightning's tips are about a Trainer that the user did not write."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
            # Said when the loss scaler skips the first update, as it is meant to.
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)`")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
