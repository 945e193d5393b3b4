"""Reads and writes metrics.jsonl, which has a line for each group of metrics logged at a step."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

FLUSH_SECONDS = 0.5


class JournalEntry(NamedTuple):
    step: int
    time: float
    """Seconds since 1970."""
    metrics: dict[str, float]
    end: int
    """The offset just past this line."""


class Journal:
    def __init__(self, path: Path, keep_bytes: int = 0) -> None:
        """Drops what lies past `keep_bytes`, because a resume logs those steps again."""
        self._file = path.open("ab")
        self._file.truncate(min(keep_bytes, self._file.tell()))
        self._file.seek(0, os.SEEK_END)
        self._flushed_at = 0.0

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity; float() reads them back from their names.
        numbers = {key: float(value) for key, value in metrics.items()}
        values = {key: v if math.isfinite(v) else str(v) for key, v in numbers.items()}
        now = time.time()
        line = json.dumps({"step": step, "time": round(now, 3), "metrics": values})
        self._file.write(f"{line}\n".encode())
        if now - self._flushed_at > FLUSH_SECONDS:
            self.flush()
            self._flushed_at = now

    def flush(self) -> None:
        self._file.flush()

    def sync(self) -> int:
        """Makes every line durable, and returns the size for a checkpoint to remember."""
        self.flush()
        os.fsync(self._file.fileno())
        return self._file.tell()

    def close(self) -> None:
        self._file.close()


def read_journal(path: Path, offset: int = 0) -> Iterator[JournalEntry]:
    """Yields the complete lines from `offset` on. This is safe while a run is writing."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            fields = json.loads(line)
            metrics = {key: float(value) for key, value in fields["metrics"].items()}
            yield JournalEntry(fields["step"], fields["time"], metrics, offset)


def read_history(path: Path) -> dict[str, list[tuple[int, float]]]:
    """Returns each metric's (step, value) pairs, in order."""
    history: dict[str, list[tuple[int, float]]] = {}
    for entry in read_journal(path):
        for key, value in entry.metrics.items():
            history.setdefault(key, []).append((entry.step, value))
    return history
