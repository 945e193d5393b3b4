"""Spreads a seed's trials over a search space."""

import functools
import itertools
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from pipeline.config.overrides import parse_override
from pipeline.sweep.space import Choice, Span, dimension

RATE = "optimizer.lr"
RANGE_DECADES = 1.5
"""The width of the rate's range, in powers of ten."""


class Point(NamedTuple):
    seed: int
    overrides: tuple[str, ...]
    position: float = 0.0
    """The rate, in powers of ten from the middle of the declared range."""


class Space:
    """One optimizer's dimensions. The range of the rate may move, unless the user typed it."""

    def __init__(self, sweeps: Sequence[str], *, is_rate_typed: bool = False) -> None:
        self.sweeps = {parse_override(t).key_or_group: t.partition("=")[2] for t in sweeps}
        self.axes = [dimension(parse_override(text)) for text in sweeps]
        rate = dict(zip(self.sweeps, self.axes, strict=True)).get(RATE)
        self.rate: Span | None = None
        """The rate's dimension, if it may move."""
        self.middle, self.width = 1.0, RANGE_DECADES
        if isinstance(rate, Span) and rate.log and not (rate.step or is_rate_typed):
            self.rate, self.middle = rate, float(f"{math.sqrt(rate.low * rate.high):.2g}")
            self.width = min(RANGE_DECADES, math.log10(rate.high / rate.low)) or RANGE_DECADES

    def rate_at(self, position: float) -> float:
        return float(f"{self.middle * 10**position:.3g}")

    def centre(self, seed: int, position: float = 0.0) -> Point:
        """The middle of every dimension, but for a rate that has moved."""
        return self._point(seed, [0.5] * len(self.axes), position)

    def points(self, seed: int, count: int, block: int, centre: float) -> list[Point]:
        """Up to `count` points, in evenly spread blocks that each have a random shift.

        The shift makes it a matter of luck, new for each seed, how near a point falls to the best
        setting. The rates repeat along the log scale with the range's width as their period, so a
        range that moves keeps the points that it still covers. A larger count only adds points.
        """
        grid = [axis.options for axis in self.axes if isinstance(axis, Choice)]
        if len(grid) == len(self.axes) and math.prod(map(len, grid)) <= count:
            return [Point(seed, overrides) for overrides in itertools.product(*grid)]
        if count == 1:
            return [self.centre(seed)]
        points, low = [], centre - self.width / 2
        for start in range(0, count, block):
            draw = random.Random(f"{seed} {start}").random
            shifts = [draw() for _ in self.axes]
            for row in even_shares(len(self.axes), block)[: count - start]:
                shares = [(share + shift) % 1 for share, shift in zip(row, shifts, strict=True)]
                position = self.width * shares[self.axes.index(self.rate)] if self.rate else 0.0
                position += self.width * math.ceil((low - position) / self.width)
                points.append(self._point(seed, shares, position))
        return list({point.overrides: point for point in points}.values())

    def _point(self, seed: int, shares: Sequence[float], position: float) -> Point:
        overrides = (
            f"{axis.key}={self.rate_at(position)}" if axis is self.rate else axis.at(share)
            for axis, share in zip(self.axes, shares, strict=True)
        )
        return Point(seed, tuple(overrides), position if self.rate else 0.0)


@functools.cache
def even_shares(dimensions: int, count: int) -> list[list[float]]:
    """Sobol points in the unit cube, each moved to the middle of its stratum in every dimension."""
    from scipy.stats import qmc

    # The first Sobol point is a corner.
    rows = qmc.Sobol(dimensions, scramble=False).random_base2(count.bit_length())[1 : count + 1]
    return list(((rows.argsort(axis=0).argsort(axis=0) + 0.5) / count).tolist())
