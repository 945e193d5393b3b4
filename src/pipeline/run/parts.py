"""Builds what a run trains with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import nn

from pipeline.compat.lightning import makes_layers_late
from pipeline.console import warn
from pipeline.data.randomness import RandomState, isolated_randomness
from pipeline.evaluation.baseline import check_baseline
from pipeline.evaluation.evaluator import Evaluator, build_evaluators
from pipeline.lightning.objective import with_declared_objective
from pipeline.lightning.user_data import lightning_reads_loaders
from pipeline.machine import allowed_cores, launched_ranks
from pipeline.models.build import build_model, check_model, restore_model
from pipeline.models.data import calibrate, with_frozen_features
from pipeline.models.loss import build_loss
from pipeline.models.warm_start import require_pinned_weights
from pipeline.optim.from_model import choose_optimizer
from pipeline.plugin.config import DEFAULT_OBJECTIVE, TRAINING_LOSS, Config
from pipeline.plugin.custom import Custom
from pipeline.plugin.data import Data
from pipeline.record.checkpoints import Checkpoint
from pipeline.run.memory import (
    build_within_memory,
    explaining_lack_of_memory,
    require_room_to_train,
    weight_bytes,
)
from pipeline.training.selection import direction_of

SMALL_MULTIPLICATIONS = 8_000_000
"""In a batch's forward pass."""
_DENSE = (nn.Linear, nn.Embedding, nn.BatchNorm1d, nn.LayerNorm)


@dataclass
class RunParts:
    config: Config
    data: Data
    model: torch.nn.Module
    evaluators: dict[str, Evaluator]
    checkpoint: Checkpoint | None
    random: RandomState
    has_trained: bool = False
    """Only scoring and exports are left."""
    undo: Callable[[], bool] | None = None
    """When a complete run goes further: puts it back as it was, if it still can."""

    @property
    def direction(self) -> Literal["min", "max"]:
        return direction_of(self.config.objective, self.config, self.evaluators)


def is_small(parts: RunParts) -> bool:
    """More threads do not speed such a network up, and on a busy machine slow it tenfold."""
    layers = [layer for layer in parts.model.modules() if list(layer.parameters(recurse=False))]
    if makes_layers_late(parts.model):  # Its size is not known yet.
        return False
    if parts.data.schema.input_dtype == "int64" or not all(isinstance(m, _DENSE) for m in layers):
        return False
    weights = sum(layer.weight.numel() for layer in layers if isinstance(layer, nn.Linear))
    is_flat = len(parts.data.schema.input_shape) == 1 or not isinstance(parts.config.model, Custom)
    return is_flat and weights * parts.config.data.batch_size <= SMALL_MULTIPLICATIONS


def build(config: Config, data: Data, checkpoint: Checkpoint | None = None) -> RunParts:
    """Builds the model from the seed, and checks that all the parts fit together."""
    config = _fitted_to_data(config, data)
    check_baseline(config, data)
    with (random := RandomState(config.seed)):
        model = build_within_memory(lambda: _model(config, data, checkpoint))
        if checkpoint:
            del checkpoint["model"]  # A second copy of the weights.
        config = choose_optimizer(config, model)
        require_room_to_train(config, model)
        with explaining_lack_of_memory(model):
            data = with_frozen_features(config, data, model)
            if not checkpoint:
                calibrate(config, data, model)
        loss, size = build_loss(config.model, data.schema), weight_bytes(model)
        check_model(model, data, loss, is_resume=checkpoint is not None)
        if weight_bytes(model) > size:  # Lazy layers have only now been made.
            require_room_to_train(config, model)
    with isolated_randomness(config.seed), explaining_lack_of_memory(model):
        config.trainer.check_fit(config, data, model)
        config = with_declared_objective(config, data, model)
        evaluators = config.trainer.evaluators(
            config, data, model, partial(build_evaluators, loss=loss)
        )
    is_default = config.objective == DEFAULT_OBJECTIVE or not config.picked("objective")
    if is_default and config.objective.partition("/")[0] not in evaluators:
        config = config.model_copy(update={"objective": TRAINING_LOSS})
    _check_plateau_mode(config, direction_of(config.objective, config, evaluators))
    for monitor in config.monitor.values():
        monitor.check_fit(lambda key: direction_of(key, config, evaluators))
    # A follower has the first rank's weights, but dropout of its own. Lightning seeds all ranks
    # alike, and a user's `setup` relies on that to divide the rows in one way.
    if is_follower(config) and not lightning_reads_loaders(config, data, model):
        random = RandomState(config.seed + 1_000_003 * launched_ranks()[0])
    return RunParts(config, data, model, evaluators, checkpoint, random)


def _check_plateau_mode(config: Config, direction: str) -> None:
    mode = config.scheduler.arguments.get("mode") if isinstance(config.scheduler, Custom) else None
    if mode in ("min", "max") and mode != direction:
        warn(
            f"scheduler.mode={mode} cuts the rate while {config.objective} improves. Leave it out."
        )


def _model(config: Config, data: Data, checkpoint: Checkpoint | None) -> nn.Module:
    if checkpoint:
        return restore_model(config, data.schema, checkpoint["model"], data.datamodule)
    set_up = not config.trainer.sets_up_modules
    model = build_model(config, data.schema, datamodule=data.datamodule, set_up=set_up)
    require_pinned_weights(config)  # After they are read, since the parent may be training.
    return model


def _fitted_to_data(config: Config, data: Data) -> Config:
    """Only loading shows that a user's own data has no validation rows."""
    is_default = config.objective == DEFAULT_OBJECTIVE and config.eval["validation"].path is None
    if is_default and isinstance(config.data, Custom) and "validation" not in data.splits:
        return config.model_copy(update={"objective": TRAINING_LOSS})
    return config


def is_follower(config: Config) -> bool:
    return launched_ranks()[0] > 0 and config.trainer.rank_count() > 1


def thread_count(config: Config, available: int) -> int:
    share = allowed_cores() // max(1, config.trainer.process_count())
    return config.trainer.threads or max(1, min(available, share))


@contextmanager
def threads(config: Config) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(thread_count(config, previous))
    try:
        yield
    finally:
        torch.set_num_threads(previous)
