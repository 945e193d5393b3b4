"""Watches a stream that is divided by position, which must come in one order on every pass."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pipeline.data.custom.batches import inputs_and_targets, target_key
from pipeline.errors import UserError

WATCHED_ROWS = 2048
_UNSTEADY = (
    "the stream gives other rows on each pass, and is divided by position. If it shuffles, "
    "held-out rows are trained on. Leave the shuffling out, return a dict with a stream for each "
    "of train, validation and test, or set data.validation=0 data.test=0."
)


class OrderWatch:
    """It makes no pass of its own, since that would advance the stream's state."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.only_warns = False
        """Set for a run that began in an earlier release, which must be able to go on."""
        self._first_targets: dict[int, int] = {}

    def watched(self, stream: Iterable[Any]) -> Iterator[Any]:
        rows = iter(stream)
        for number, row in enumerate(itertools.islice(rows, WATCHED_ROWS)):
            target = _digest(_target(row))
            if self._first_targets.setdefault(number, target) != target:
                if not self.only_warns:
                    raise UserError(f"data: {_UNSTEADY}")
                self.warnings[:] = [f"possible leak: {_UNSTEADY}"]
            yield row
        yield from rows


def _digest(target: Any) -> int:
    """A list prints many times faster than a tensor."""
    return zlib.crc32(repr(target.tolist() if hasattr(target, "tolist") else target).encode())


def _target(row: Any) -> Any:
    """A row is not collated yet, so its inputs may be no tensors."""
    if isinstance(row, Mapping) and (key := target_key(row)):
        return row[key]
    return inputs_and_targets(row)[1]
