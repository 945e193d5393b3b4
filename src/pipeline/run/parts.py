"""Builds what a run trains with, and checks that it fits together and fits in memory."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Literal

import psutil
import torch
from rich.filesize import decimal
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from pipeline.components.data.randomness import RandomState, isolated_randomness
from pipeline.components.evaluation.baseline import check_baseline
from pipeline.components.evaluation.evaluator import Evaluator, build_evaluators
from pipeline.components.export.ahead import ExportsAhead
from pipeline.components.models.build import (
    build_model,
    calibrate,
    check_model,
    restore_model,
    with_frozen_features,
)
from pipeline.components.models.loss import build_loss
from pipeline.components.models.warm_start import require_pinned_weights
from pipeline.components.optim.modify import check_modifiers
from pipeline.components.optim.specs import choose_optimizer
from pipeline.components.trainers.lightning.objective import with_declared_objective
from pipeline.components.trainers.lightning.user_data import lightning_reads_loaders
from pipeline.components.trainers.selection import direction_of
from pipeline.core.compat.lightning import makes_layers_late
from pipeline.core.config.stored import differences, from_stored
from pipeline.core.console import warn
from pipeline.core.errors import RunError, UserError
from pipeline.core.machine import allowed_cores, is_out_of_memory, launched_ranks
from pipeline.core.plugin.config import DEFAULT_OBJECTIVE, TRAINING_LOSS, Config
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.data import Data
from pipeline.core.plugin.trainer import ForkContext
from pipeline.store.checkpoints import TRAINED_UNDER, Checkpoint
from pipeline.store.result import Result

LARGE_BYTES = 50_000_000
"""The memory of a smaller model is neither checked nor freed early."""
SMALL_MULTIPLICATIONS = 8_000_000
"""A network with at most this many multiplications in a batch's forward pass gets one thread."""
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
    """True if only scoring and exports are left."""
    undo: Callable[[], bool] | None = None
    """Restores a complete run if resuming it fails before a save. Returns whether it did."""
    exports: ExportsAhead = field(default_factory=ExportsAhead)

    @property
    def direction(self) -> Literal["min", "max"]:
        return direction_of(self.config.objective, self.config, self.evaluators)


def is_small(parts: RunParts) -> bool:
    """Returns whether the network is so small that more threads would only slow it down."""
    layers = [layer for layer in parts.model.modules() if list(layer.parameters(recurse=False))]
    if makes_layers_late(parts.model):  # Its size is not known yet.
        return False
    if parts.data.schema.input_dtype == "int64" or not all(isinstance(m, _DENSE) for m in layers):
        return False
    weights = sum(layer.weight.numel() for layer in layers if isinstance(layer, nn.Linear))
    is_flat = len(parts.data.schema.input_shape) == 1 or not isinstance(parts.config.model, Custom)
    return is_flat and weights * parts.config.data.batch_size <= SMALL_MULTIPLICATIONS


def build(
    config: Config,
    data: Data,
    checkpoint: Checkpoint | None = None,
    exports: ExportsAhead | None = None,
) -> RunParts:
    """Builds the model from the seed, and checks that all the parts fit together."""
    config = _with_possible_objective(config, data)
    check_baseline(config, data)
    random = RandomState(config.seed)
    with random:
        model = _build_within_memory(lambda: _model(config, data, checkpoint))
        if checkpoint:
            del checkpoint["model"]  # The model holds these weights now.
        config = choose_optimizer(config, model)
        check_modifiers(config)
        _require_memory_to_train(config, model)
        with explaining_lack_of_memory(model):
            data = with_frozen_features(config, data, model)
            if not checkpoint:
                calibrate(config, data, model)
        loss, size = build_loss(config.model, data.schema), weight_bytes(model)
        check_model(model, data, loss, is_resume=checkpoint is not None)
        if weight_bytes(model) > size:  # Lazy layers have only now been made.
            _require_memory_to_train(config, model)
    with isolated_randomness(config.seed), explaining_lack_of_memory(model):
        if exports and weight_bytes(model) < LARGE_BYTES:
            exports.start(config, data, model)  # The next line may take seconds, for imports.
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
    if checkpoint and TRAINED_UNDER in checkpoint:
        _adapt(checkpoint, config, data, model)
    # The other ranks start from the first rank's weights, but need their own dropout masks. With a
    # user's loaders all keep one seed, as in Lightning, so that `setup` splits the rows alike.
    if is_follower(config) and not lightning_reads_loaders(config, data, model):
        random = RandomState(config.seed + 1_000_003 * launched_ranks()[0])
    return RunParts(config, data, model, evaluators, checkpoint, random)


def _adapt(checkpoint: Checkpoint, config: Config, data: Data, model: nn.Module) -> None:
    """Lets the trainer adapt a checkpoint that another run has trained to this run's settings."""
    stored = checkpoint[TRAINED_UNDER]
    keys = [change["key"] for change in differences(stored, config)]
    # The earlier optimizer's plugin is not needed if another one takes its place.
    before = from_stored(stored, Path.cwd(), Result(), lenient=True)
    config.trainer.adapt_checkpoint(ForkContext(checkpoint, before, config, keys, data, model))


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


def _with_possible_objective(config: Config, data: Data) -> Config:
    """Makes the training loss the objective if a user's own data has no validation rows."""
    is_default = config.objective == DEFAULT_OBJECTIVE and config.eval["validation"].path is None
    if is_default and isinstance(config.data, Custom) and "validation" not in data.splits:
        return config.model_copy(update={"objective": TRAINING_LOSS})
    return config


def is_follower(config: Config) -> bool:
    """Returns whether this process is a rank other than the first, which keeps the records."""
    return launched_ranks()[0] > 0 and config.trainer.rank_count() > 1


@contextmanager
def threads(config: Config) -> Iterator[None]:
    previous = torch.get_num_threads()
    share = allowed_cores() // max(1, config.trainer.process_count())
    torch.set_num_threads(config.trainer.threads or max(1, min(previous, share)))
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@cache
def memory_limit() -> int:
    """Returns the bytes of memory and swap, or a lower limit of the container or the shell."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # The file is missing, or says "max".
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return int(min(limit for limit in limits if limit > 0))


def weight_bytes(model: nn.Module) -> int:
    return sum(map(_size, chain(model.parameters(), model.buffers())))


def _size(tensor: torch.Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) or tensor.is_sparse else tensor.nbytes


def _build_within_memory(build: Callable[[], nn.Module]) -> nn.Module:
    """Stops at the layer that passes the limit, before the system kills the process for it."""
    sizes: dict[int, int] = {}

    def count(module: nn.Module, name: str, weights: nn.Parameter) -> None:
        if _size(weights) > LARGE_BYTES // 100 and weights.is_cpu:
            sizes[weights.data_ptr()] = _size(weights)
            if 2 * sum(sizes.values()) > memory_limit():
                raise MemoryError

    try:
        with register_module_parameter_registration_hook(count):
            return build()
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        size = sum(sizes.values())
        # The meta device gives the size without memory. The user's code may fail there in any way.
        with suppress(Exception), torch.device("meta"):
            size = weight_bytes(build())
        if 2 * size > memory_limit():
            raise _too_large(size) from error
        # The model would fit alone. This message lets a stack's trials go on one by one.
        raise UserError(lack_of_memory(size, error)) from error


def _require_memory_to_train(config: Config, model: nn.Module) -> None:
    """Counts each trained weight three times: itself, its gradient, and its best value so far."""
    size = weight_bytes(model)
    if size < LARGE_BYTES or config.optimizer.groups or config.trainer.device_type() != "cpu":
        return
    trained = sum(_size(weights) for weights in model.parameters() if weights.requires_grad)
    if size + 2 * trained > memory_limit():
        raise _too_large(size)


def _too_large(size: int) -> UserError:
    return UserError(
        f"model: it is too large for memory. Its weights take {decimal(size)}, training needs "
        f"several times that, and there are {decimal(memory_limit())}. Make the "
        "model smaller, or use a machine with more memory."
    )


@contextmanager
def explaining_lack_of_memory(model: nn.Module | Path) -> Iterator[None]:
    """Turns a refused allocation into a UserError with the size of the model, or of its file."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if isinstance(error, UserError | RunError) or not is_out_of_memory(error):
            raise
        size = model.stat().st_size if isinstance(model, Path) else weight_bytes(model)
        raise UserError(lack_of_memory(size, error)) from error


def lack_of_memory(size: int, cause: BaseException | str) -> str:
    return (
        f"Out of memory, with a model whose weights take {decimal(size)}. "
        f"Lower data.batch_size, or make the model smaller. {cause}".rstrip()
    )
