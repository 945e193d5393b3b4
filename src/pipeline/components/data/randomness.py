"""Seeds, saves and restores the global generators of Python, NumPy, torch and the GPU together."""

import functools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@functools.cache
def _has_mps() -> bool:
    return torch.backends.mps.is_available()


@functools.cache
def _has_cuda() -> bool:
    return torch.cuda.device_count() > 0


def _gpus_in_use() -> dict[str, Any]:
    """Returns torch's module for each kind of GPU in use, without starting any GPU."""
    if torch.cuda.is_initialized():
        return {"cuda": torch.cuda}
    return {"mps": torch.mps} if _has_mps() and not get_worker_info() else {}


def _capture(all_gpus: bool = False) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state()}
    state |= {kind: gpu.get_rng_state() for kind, gpu in _gpus_in_use().items()}
    if all_gpus and "cuda" in state:
        state["every cuda"] = torch.cuda.get_rng_state_all()
    return state | {"torch": torch.get_rng_state()}


def _restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "every cuda" in state:
        return torch.cuda.set_rng_state_all(state["every cuda"])
    # A GPU that had not started at the capture had drawn nothing, so it gets the CPU's seed.
    # Otherwise CUDA would start with torch's latest seed, which may be another run's.
    if state.get("cuda") is None and _has_cuda():
        torch.cuda.manual_seed_all(torch.initial_seed())
    for kind, gpu in _gpus_in_use().items():
        if state.get(kind) is not None:
            gpu.set_rng_state(state[kind])
        elif kind == "mps":
            gpu.manual_seed(torch.initial_seed())


def get_random_state() -> dict[str, Any]:
    """Returns the state of all generators, in types that a checkpoint can hold."""
    state = _capture()
    (version, words, gauss), (name, keys, *rest) = state["python"], state["numpy"]
    return state | {
        "python": (version, torch.from_numpy(np.array(words, dtype=np.int64)), gauss),
        "numpy": (name, torch.from_numpy(keys.astype(np.int64)), *rest),
    }


def set_random_state(state: dict[str, Any]) -> None:
    (version, words, gauss), (name, keys, *rest) = state["python"], state["numpy"]
    if state.get("cuda") is not None and torch.cuda.is_available():
        torch.cuda.init()
    python, numpy = (version, tuple(words.tolist()), gauss), (name, keys.numpy(), *rest)
    _restore(state | {"python": python, "numpy": numpy})


@contextmanager
def isolated_randomness(seed: int) -> Iterator[None]:
    """Seeds the generators for the block, and restores their earlier state afterwards."""
    outside = _capture()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # Not torch.manual_seed, which is slow and reseeds every GPU.
    torch.default_generator.manual_seed(seed)
    if _has_cuda():  # The block may be the first to use CUDA.
        torch.cuda.manual_seed(seed)
    if "mps" in outside:
        torch.mps.manual_seed(seed)
    try:
        yield
    finally:
        _restore(outside)


class RandomState:
    """One run's generators. They are the global ones within `with`, which may be nested."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._own: dict[str, Any] | None = None
        self._depth = 0

    def __enter__(self) -> None:
        if not self._depth:
            self._outside = _capture(all_gpus=True)
            if self._own:
                _restore(self._own)
            else:
                seed_everything(self._seed)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._own = _capture(all_gpus=True)
            _restore(self._outside)
