"""What decides a sweep's trials: it is asked for jobs, and told how they ended."""

from abc import ABC, abstractmethod

from pipeline.record.sweep import TrialRecord
from pipeline.sweep.jobs import TrialJob
from pipeline.sweep.pruning import PrunerSpec


class Sweeper(ABC):
    examples: list[TrialJob]
    """Jobs that stand for all the others in the checks before training. At least one."""
    trials: list[TrialRecord]
    """Those that count for this command, as far as they are known."""
    remaining: int
    """How many jobs it expects to hand out."""
    total: int
    """The whole sweep's trials. Threads are shared out by it, so a resume gets the same."""
    export = "none"
    batch_size: int | None = None
    """How many processes a launcher that works in batches is given at a time."""
    pruner: PrunerSpec | None = None

    @abstractmethod
    def ask(self, count: int) -> list[TrialJob]:
        """The next jobs, each entered in the sweep's folder; none at the end.

        `count` is how many could start now, and only a hint.
        """

    @abstractmethod
    def tell(self, trial: TrialRecord) -> None:
        """A trial that was asked for has ended."""

    @abstractmethod
    def has_succeeded(self) -> bool:
        """Decides the exit status, once every trial has ended."""
