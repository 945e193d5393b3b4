"""The protocol of format 1, with which a comparison that began in it is finished."""

import math
from collections.abc import Iterator

from pipeline.compare.points import Point, even_shares
from pipeline.compare.tuning import Tuning
from pipeline.sweep.space import Choice, Span


class SingleTuning(Tuning):
    """Tunes once, within the declared space, and trains the winner on each seed."""

    def scan(self) -> Iterator[list[Point]]:
        count, axes = self.budgets[0].trials, self.space.axes
        rows = even_shares(len(axes), count) if axes else [[]]
        points = (tuple(map(_value, axes, row, [count] * len(axes))) for row in rows)
        self._tried = [Point(self.seed, overrides) for overrides in dict.fromkeys(points)]
        self.moves_range = False
        yield self._tried

    def tune(self) -> Iterator[list[Point]]:
        best = min(self._tried, key=lambda point: self.scores[point].objective)
        if self.scores[best].objective < math.inf:
            self.trials = [[best._replace(seed=s)] for s in self.fresh_seeds(self.budgets[0].seeds)]
            yield [point for [point] in self.trials]

    def candidates(self) -> list[Point]:
        return self._tried


def _value(axis: Choice | Span, share: float, count: int) -> str:
    """Rates that lie far apart get two digits."""
    text = axis.at(share)
    if isinstance(axis, Span) and axis.log and (axis.high / axis.low) ** (1 / count) > 1.25:
        return axis.override(float(f"{float(text.rpartition('=')[2]):.2g}"))
    return text
