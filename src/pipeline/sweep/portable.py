"""Sends objects of the project's own classes to a process that knows nothing of the project."""

import contextlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import cloudpickle

from pipeline.plugin.registry import discover, project_on_path

Value = TypeVar("Value")


@dataclass(frozen=True)
class Portable(Generic[Value]):
    """Unpickling it loads the project's plugins first. A fork inherits it at no cost."""

    value: Value

    def __call__(self: "Portable[Callable[[Any], object]]", argument: Any) -> object:
        return self.value(argument)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (Path.cwd(), cloudpickle.dumps(self.value))


def _unpack(project: Path, value: bytes) -> Portable[Any]:
    with contextlib.chdir(project), project_on_path():
        discover()
        return Portable(pickle.loads(value))
