"""Refuses a model that cannot fit in memory, before the system kills the process for it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from pipeline.console import warn
from pipeline.errors import RunError, UserError
from pipeline.machine import is_out_of_memory
from pipeline.plugin.config import Config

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
