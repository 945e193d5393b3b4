"""Gives a user's LightningModule what Lightning would, when it is built or scored outside `fit`."""

from contextlib import suppress
from typing import Any

import pytorch_lightning as pl
from torch import nn

from pipeline.data.custom.idle_trainer import idle_trainer, quiet, wind
from pipeline.data.randomness import isolated_randomness


def complete(module: nn.Module, datamodule: Any, seed: int) -> None:
    """Some modules make their layers in `setup` or `configure_model`."""
    if not isinstance(module, pl.LightningModule):  # The other package's, which is refused later.
        return
    module.trainer = idle_trainer(datamodule)
    module.trainer.strategy.connect(module)
    # What needs the real Trainer is done in `fit`, which also shows any fault.
    with suppress(Exception), isolated_randomness(seed):
        module.setup("fit")
        module.configure_model()


def as_at(module: nn.Module, epoch: int, step: int) -> None:
    """For scoring kept weights: its steps may read the epoch, or their optimizer's rate."""
    if isinstance(module, pl.LightningModule):
        wind(module.trainer, epoch, step)
        with suppress(Exception), quiet():  # It may need the length of the training data.
            module.trainer.strategy.setup_optimizers(module.trainer)
