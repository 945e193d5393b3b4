"""The interface that a launcher implements, to run a sweep's trials in processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pipeline.core.plugin.config import Config
from pipeline.sweep.folder import TrialJob


class Exit(NamedTuple):
    """A process that has ended. Its trials' folders hold their results."""

    jobs: Sequence[TrialJob]
    error: BaseException | None = None
    """What ended the process, if it did not end by itself."""


class Executor(ABC):
    is_remote = False
    """Its trials may run on other machines, and this one may not have the data."""
    uses_terminal = False
    """Its trials print to this terminal, so no live table is drawn."""
    stacks_unasked = True
    """Trials may share a process although the user named no trainer."""

    def prepare(self, configs: Sequence[Config]) -> None:  # noqa: B027
        """Is called before any job, and raises UserError if such configs could not be trained."""

    @abstractmethod
    def capacity(self, config: Config) -> int:
        """Returns how many processes with this config it runs at a time."""

    @abstractmethod
    def has_room(self, config: Config) -> bool:
        """Whether one more could start now. Always true when none is running."""

    @abstractmethod
    def submit(self, jobs: Sequence[TrialJob]) -> None:
        """Starts one process that trains or resumes all of these jobs."""

    @abstractmethod
    def poll(self, tick: Callable[[], None]) -> list[Exit]:
        """Waits for a process to end, or for a moment. A long wait calls `tick` now and then."""

    @abstractmethod
    def cancel(self) -> list[Exit]:
        """Tells every running trial to save and stop, and frees the executor's resources."""
