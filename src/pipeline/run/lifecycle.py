"""Old names, until their callers have moved."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pipeline.run.active import ActiveRun, new_folder
from pipeline.training.signals import Signals

_parts = {}


def create(folder: Any, parts: Any) -> Any:
    _parts[folder.path] = parts
    return new_folder(folder, parts)


@contextmanager
def owning(folder: Any, config: Any) -> Iterator[Signals]:
    with Signals().handled() as signals, ActiveRun(folder, _parts[folder.path], signals).recorded():
        yield signals
