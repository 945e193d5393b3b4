"""Samples the machine's CPU, memory and GPU use into a journal of its own, in the run's folder."""

from contextlib import closing
from pathlib import Path

from pipeline.compat.mlflow import system_monitors
from pipeline.record.inventory import Inventory
from pipeline.record.journal import Journal, read_journal


class SystemSampler:
    def __init__(self, journal_file: Path, inventory: Inventory) -> None:
        self._file, self._inventory = journal_file, inventory
        entries = list(read_journal(journal_file))
        self._step, self._size = len(entries), entries[-1].end if entries else 0
        self._monitors = system_monitors()
        self._read()  # CPU use is measured since the reading before.

    def sample(self) -> None:
        with closing(Journal(self._inventory.add(self._file), self._size)) as journal:
            journal.log(self._step, self._read())
            self._step, self._size = self._step + 1, journal.sync()

    def _read(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for monitor in self._monitors:
            monitor.collect_metrics()
            values |= {f"system/{key}": value for key, value in monitor.aggregate_metrics().items()}
            monitor.clear_metrics()
        return values
