"""The global random state of Python, NumPy and torch, as one thing."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def get_random_state() -> dict[str, Any]:
    """In types that a checkpoint can hold."""
    name, keys, *rest = np.random.get_state()
    version, words, gauss = random.getstate()
    return {
        "python": (version, torch.from_numpy(np.array(words, dtype=np.int64)), gauss),
        "numpy": (name, torch.from_numpy(np.array(keys, dtype=np.int64)), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_random_state(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    name, keys, *rest = state["numpy"]
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


@contextmanager
def isolated_randomness(seed: int) -> Iterator[None]:
    """The block draws from its own seed, and the state outside goes on as if it had not run."""
    state = get_random_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # Not torch.manual_seed, which is slow and reseeds every GPU.
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        set_random_state(state)
