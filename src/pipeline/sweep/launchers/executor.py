"""The one interface between a sweep and the processes that train its trials."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pipeline.core.plugin.config import Config
from pipeline.sweep.folder import TrialJob


class Exit(NamedTuple):
    """A process has ended. Its trials' folders hold their results."""

    jobs: Sequence[TrialJob]
    error: BaseException | None = None
    """What ended the process, if it did not end by itself."""


class Executor(ABC):
    is_remote = False
    """Its trials may run on other machines, and this one may not have the data."""
    uses_terminal = False
    """Its trials print to this terminal, so no live table is drawn."""

    def prepare(self, configs: Sequence[Config]) -> None:  # noqa: B027
        """Comes before any job. Raises UserError if it could not train such configs."""

    @abstractmethod
    def capacity(self, config: Config) -> int:
        """How many processes with this config it runs at a time."""

    @abstractmethod
    def has_room(self, config: Config) -> bool:
        """Whether one more could start now. Always true when none is running."""

    @abstractmethod
    def submit(self, jobs: Sequence[TrialJob]) -> None:
        """Has one process train or resume all of these jobs."""

    @abstractmethod
    def poll(self, tick: Callable[[], None]) -> list[Exit]:
        """Waits for a process to end, or for a moment. A long wait calls `tick` now and then."""

    @abstractmethod
    def cancel(self) -> list[Exit]:
        """Has all that is running save and stop, and frees what it holds."""
