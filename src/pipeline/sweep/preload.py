"""Prepares what trials' processes need: imports and data for a fork, pickles for a spawn."""

import contextlib
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import cloudpickle
import psutil

from pipeline.core.errors import UserError
from pipeline.core.machine import import_modules
from pipeline.core.plugin import imports
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Data, Schema
from pipeline.core.plugin.registry import discover, notebook_hooks, project_on_path
from pipeline.core.processes import Child, fork_is_safe
from pipeline.store import tracking

# A run imports these on first use.
LATE_IMPORTS = (
    "pipeline.run",
    "pipeline.components.monitors.progress",
    "pipeline.components.monitors.specs",
    "safetensors.torch",
    "torch.utils.serialization",
)
MAX_DATA_SETS = 8
MEMORY_SHARE = 0.25
Value = TypeVar("Value")


def import_training(config: Config) -> None:
    """Imports what a run needs, so that each forked trial inherits it."""
    tracking.warm_up(config.tracking)
    import_modules(LATE_IMPORTS)
    config.trainer.preload(config)
    tracking.preload(config.tracking)


class DataCache:
    """Keeps the latest data sets, within a share of the memory. Forks read them without a copy."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[Data | None, int]] = {}
        self._schemas: dict[str, Schema | None] = {}
        self._budget = MEMORY_SHARE * psutil.virtual_memory().available

    def get(self, config: Config, schema: Schema | None = None) -> Data | None:
        """Returns the data, or None if the user's code fails, which its trial will then record.

        `schema` is an earlier run's preprocessing, which then holds for this data set.
        """
        from pipeline.components.models.build import data_key, load_data

        key = data_key(config)
        stored = self._schemas.setdefault(key, schema)
        if key not in self._entries:
            while self._entries and (
                len(self._entries) >= MAX_DATA_SETS
                or sum(size for _, size in self._entries.values()) > self._budget
            ):
                del self._entries[next(iter(self._entries))]
            before = psutil.Process().memory_info().rss
            try:
                with one_thread():
                    data = load_data(config, stored)
            except UserError:
                raise
            except Exception:  # The user's data code may raise anything.
                data = None
            self._entries[key] = data, max(0, psutil.Process().memory_info().rss - before)
        self._entries[key] = self._entries.pop(key)
        return self._entries[key][0]

    def for_fork(self, config: Config) -> Data | None:
        """Returns the data for a fork to inherit, or None if the trial must load it itself."""
        with contextlib.suppress(UserError):
            data = self.get(config) if fork_is_safe() else None
            return data if fork_is_safe() else None  # Loading it may have started CUDA.
        return None


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Keeps torch to one thread. Once OpenMP has started more, a later fork would hang."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class Portable(Generic[Value]):
    """Wraps a value that is sent to a process that knows nothing of the project.

    Unpickling it loads the project's plugins, its pinned code and a notebook's definitions.
    """

    value: Value

    def __call__(self: "Portable[Callable[[Any], object]]", argument: Any) -> object:
        return self.value(argument)

    def __reduce__(self) -> tuple[Any, ...]:
        value, main = cloudpickle.dumps(self.value), vars(sys.modules["__main__"])
        # A config names a notebook's class as text: `_target_=__main__.Net`.
        names = {name.decode() for name in re.findall(rb"__main__\.(\w+)", value)}
        definitions = notebook_hooks() | {name: main[name] for name in names if name in main}
        return _unpack, (Path.cwd(), imports.current_pins(), cloudpickle.dumps(definitions), value)


def call_in_child(
    function: Callable[[], Value], log: Path | None = None, env: Mapping[str, str] = {}
) -> Value | None:
    """Calls the function in another process. Returns None if that ends without an answer."""
    with Child(Portable(lambda parent: parent.send(function())), log, env) as child:
        try:
            value: Value = child.connection.recv()
        except (EOFError, OSError):
            return None
    return value


def _unpack(
    project: Path, pins: imports.PinnedSources | None, definitions: bytes, value: bytes
) -> Portable[Any]:
    imports.set_pins(pins)
    with contextlib.chdir(project), project_on_path():
        vars(sys.modules["__main__"]).update(pickle.loads(definitions))
        discover()
        return Portable(pickle.loads(value))
