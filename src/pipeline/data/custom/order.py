"""Watches a stream that is divided by position, which must come in one order on every pass."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pipeline.data.custom.batches import inputs_and_targets, target_key

WATCHED_ROWS = 64
_UNSTEADY = (
    "possible leak: the stream gives other rows on each pass, and is divided by position. If it "
    "shuffles, held-out rows are trained on. Leave the shuffling out, or return a dict with a "
    "stream for each of train, validation and test."
)


class OrderWatch:
    """It makes no pass of its own, since that would advance the stream's state."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._first_targets: dict[int, str] = {}

    def watched(self, stream: Iterable[Any]) -> Iterator[Any]:
        rows = iter(stream)
        for number, row in enumerate(itertools.islice(rows, WATCHED_ROWS)):
            target = repr(_target(row))
            if self._first_targets.setdefault(number, target) != target:
                self.warnings[:] = [_UNSTEADY]
            yield row
        yield from rows


def _target(row: Any) -> Any:
    """A row is not collated yet, so its inputs may be no tensors."""
    if isinstance(row, Mapping) and (key := target_key(row)):
        return row[key]
    return inputs_and_targets(row)[1]
