"""Moved to TrainerSpec."""

from typing import Any

from pipeline.compat.lightning import set_progress
from pipeline.lightning.own_module import prepare


def complete(model: Any, datamodule: Any, seed: int) -> None:
    prepare(model, datamodule)


def as_at(model: Any, epoch: int, step: int) -> None:
    set_progress(model.trainer, epoch, step)
