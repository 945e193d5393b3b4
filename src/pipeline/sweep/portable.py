"""Sends objects of the project's own classes to a process that knows nothing of the project."""

import contextlib
import pickle
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import cloudpickle

from pipeline.plugin import imports
from pipeline.plugin.registry import discover, notebook_hooks, project_on_path

Value = TypeVar("Value")


@dataclass(frozen=True)
class Portable(Generic[Value]):
    """Unpickling it loads the project's plugins, its pinned code, and what a notebook has defined.

    A fork inherits it at no cost.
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


def _unpack(
    project: Path, pins: imports.Pins | None, definitions: bytes, value: bytes
) -> Portable[Any]:
    imports.set_pins(pins)
    with contextlib.chdir(project), project_on_path():
        vars(sys.modules["__main__"]).update(pickle.loads(definitions))
        discover()
        return Portable(pickle.loads(value))
