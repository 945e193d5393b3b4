"""Refuses a model that cannot fit in memory, before the system kills the process for it.

Builds what a run trains with.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

import psutil
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from pipeline.components.data.randomness import RandomState, isolated_randomness
from pipeline.components.evaluation.baseline import check_baseline
from pipeline.components.evaluation.evaluator import Evaluator, build_evaluators
from pipeline.components.models.build import (
    build_model,
    calibrate,
    check_model,
    restore_model,
    with_frozen_features,
)
from pipeline.components.models.loss import build_loss
from pipeline.components.models.warm_start import require_pinned_weights
from pipeline.components.optim.specs import choose_optimizer
from pipeline.components.trainers.lightning.objective import with_declared_objective
from pipeline.components.trainers.lightning.user_data import lightning_reads_loaders
from pipeline.components.trainers.selection import direction_of
from pipeline.core.compat.lightning import makes_layers_late
from pipeline.core.console import warn
from pipeline.core.errors import RunError, UserError
from pipeline.core.machine import allowed_cores, is_out_of_memory, launched_ranks
from pipeline.core.plugin.config import DEFAULT_OBJECTIVE, TRAINING_LOSS, Config
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.data import Data
from pipeline.store.checkpoints import Checkpoint

LARGE_BYTES = 50_000_000
"""Below this, a model's memory is not worth any time."""
_CONTAINER_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")


def memory_limit() -> int:
    """In bytes: the machine's memory and swap, or a lower limit of the container or the shell."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # No such file, or "max".
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    if sys.platform == "linux":
        limits += [n for n in psutil.Process().rlimit(psutil.RLIMIT_AS)[:1] if n > 0]
    return int(min(limits))


def weight_bytes(model: nn.Module) -> int:
    return sum(map(_size, chain(model.parameters(), model.buffers())))


def _size(tensor: torch.Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) or tensor.is_sparse else tensor.nbytes


def build_within_memory(build: Callable[[], nn.Module]) -> nn.Module:
    """Stops at the layer that passes the limit, while nothing has touched its memory yet."""
    sizes: dict[int, int] = {}

    def count(module: nn.Module, name: str, weights: nn.Parameter) -> None:
        if (size := _size(weights)) > LARGE_BYTES // 100 and weights.is_cpu:
            sizes[weights.data_ptr()] = size
            if sum(sizes.values()) > max(LARGE_BYTES, memory_limit() // 2):
                raise MemoryError

    try:
        with register_module_parameter_registration_hook(count):
            return build()
    except (MemoryError, RuntimeError) as error:
        # torch refuses a huge tensor with a plain RuntimeError, so only the size can tell.
        outline = None
        with suppress(Exception), torch.device("meta"):
            outline = build()
        size = weight_bytes(outline) if outline is not None else sum(sizes.values())
        if 2 * size > memory_limit():
            raise _too_large(size, 2 * size) from error
        if is_out_of_memory(error):
            raise UserError(lack_of_memory(size, error)) from error
        raise


def require_room_to_train(config: Config, model: nn.Module) -> None:
    """What trains also has gradients, and a copy for the best weights so far."""
    size = weight_bytes(model)
    if size < LARGE_BYTES or config.optimizer.groups or config.trainer.device_type() != "cpu":
        return
    trained = sum(_size(weights) for weights in model.parameters() if weights.requires_grad)
    if size + 2 * trained > memory_limit():
        raise _too_large(size, size + 2 * trained)
    if size + 4 * trained > memory_limit():
        warn(
            f"the weights take {_text(size)}, and with an optimizer such as Adam training needs "
            f"{_text(size + 4 * trained)}. There are {_text(memory_limit())} of memory."
        )


@contextmanager
def explaining_lack_of_memory(model: nn.Module | Path) -> Iterator[None]:
    """Takes the model, or the file of its weights."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError | RunError) or not is_out_of_memory(error):
            raise
        size = model.stat().st_size if isinstance(model, Path) else weight_bytes(model)
        raise UserError(lack_of_memory(size, error)) from error


def lack_of_memory(size: int, cause: BaseException | str) -> str:
    return (
        f"Out of memory, with a model whose weights take {_text(size)}. "
        f"Lower data.batch_size, or make the model smaller. {cause}".rstrip()
    )


def _too_large(size: int, needed: int) -> UserError:
    return UserError(
        f"model: it is too large for memory. Its weights take {_text(size)}, training needs at "
        f"least {_text(needed)}, and there are {_text(memory_limit())}. Make the model smaller, "
        "or use a machine with more memory."
    )


def _text(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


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
