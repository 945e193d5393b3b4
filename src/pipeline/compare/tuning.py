"""Tunes one optimizer on one experiment: finds the rate's range, and then tunes on each seed.

Each seed has its own tuning and winner, so the winners' spread includes the luck of the tuning.
This module only decides what to train, which lets a simulation run it too.
"""

import functools
import itertools
import math
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipeline.core.config.overrides import parse_override
from pipeline.sweep.space import Choice, Span, dimension

RATE = "optimizer.lr"
RANGE_DECADES = 1.5
"""The width of the rate's range, in powers of ten."""
SCAN_STEP = 3
"""The scan tries this many powers of ten on each side of the default, and as many more a round."""
SCAN_LIMIT = 12
SCAN_MARGIN = 2
"""The best rate is enclosed when this many on each side of it are worse."""
TIE = 1e-3
"""Losses that differ by less than this share are equal."""
MAX_MOVES = 4
OFF_CENTRE = 0.4
"""The range moves if the median winner is this share of its width from its middle, divided by
the root of the number of seeds. More seeds show smaller differences, so they need a truer range."""
AT_EDGE = 1 / 3


class Point(NamedTuple):
    seed: int
    overrides: tuple[str, ...]
    position: float = 0.0
    """The rate, in powers of ten from the middle of the declared range."""


class Space:
    """One optimizer's search space. The range of the rate may move, unless the user typed it."""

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
        """Returns the point in the middle of every dimension, with the rate at `position`."""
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


class Budget(NamedTuple):
    trials: int
    seeds: int


class Score(NamedTuple):
    """A run's scores on validation data. Lower is better, and a failed run has infinity."""

    objective: float = math.inf
    loss: float = math.inf


class Tuning:
    """Chooses the trials. `scan` and `tune` yield rounds of points.

    The caller must put each round's results in `scores` before it asks for the next round.
    """

    def __init__(self, space: Space, seed: int, budgets: Sequence[Budget]) -> None:
        """`budgets` holds the first budget, followed by one for each extension."""
        self.space, self.seed, self.budgets = space, seed, budgets
        self.scores: dict[Point, Score] = {}
        self.centre = 0.0
        """The position of the middle of the rate's range."""
        self.trials: list[list[Point]] = []
        """Each seed's trials within the final range. Only they can win, so that an optimizer
        whose range took longer to find has no more chances than another."""
        self.problem: str | None = None
        """Why the best rate is not enclosed."""
        self.moves_range = space.rate is not None and budgets[-1].trials > 1

    def scan(self) -> Iterator[list[Point]]:
        """Tries powers of ten on the base seed, until worse rates lie on both sides of the best.

        It goes by the loss, which still has a slope where an accuracy is only noise around chance.
        """
        low, high = -SCAN_STEP, SCAN_STEP
        while self.moves_range:
            points = [self.space.centre(self.seed, power) for power in range(low, high + 1)]
            yield points
            self._scanned = (low, high)
            losses = [self.scores[point].loss for point in points]
            self.centre = low + losses.index(min(losses))
            go_down, go_up = _open_ends(losses)
            wider = (
                max(low - SCAN_STEP * go_down, -SCAN_LIMIT),
                min(high + SCAN_STEP * go_up, SCAN_LIMIT),
            )
            if wider == (low, high):
                self.problem = self._explain(losses, low, high) if go_down or go_up else None
                return
            low, high = wider

    def tune(self) -> Iterator[list[Point]]:
        """Tunes on each fresh seed, and moves the range until the winners lie around its middle."""
        if self.problem:
            return
        block = next((budget.trials for budget in self.budgets if budget.trials > 1), 1)
        # An extension goes through the earlier budgets first, to find their runs again.
        for count, seeds in self.budgets:
            for moves in range(MAX_MOVES + 1):
                self.trials = [
                    self.space.points(seed, count, block, self.centre)
                    for seed in self.fresh_seeds(seeds)
                ]
                yield self.candidates()
                best = [winner.position for winner in self.winners() if winner]
                offset = statistics.median(best) - self.centre if best and count > 1 else 0.0
                if abs(offset) <= self.space.width * OFF_CENTRE / math.sqrt(seeds):
                    break
                self.centre += offset * (moves < MAX_MOVES)
        if abs(offset) > self.space.width * AT_EDGE:
            self.problem = f"its best rate was still at the edge after {MAX_MOVES} moves"

    def fresh_seeds(self, count: int) -> list[int]:
        return [(self.seed + n) % 2**32 for n in range(1, count + 1)]

    def candidates(self) -> list[Point]:
        return [point for points in self.trials for point in points]

    def searched(self) -> dict[str, str]:
        """Returns the space as Hydra sweeps, with the rate's final range."""
        if not self.moves_range:
            return self.space.sweeps
        ends = [self.centre + side * self.space.width / 2 for side in (-1, 1)]
        low, high = map(self.space.rate_at, ends if self.trials else self._scanned)
        return self.space.sweeps | {RATE: f"tag(log, interval({low:g}, {high:g}))"}

    def winners(self) -> list[Point | None]:
        """Returns each seed's best point, or None where every trial failed."""
        best = [min(points, key=lambda p: self.scores[p].objective) for points in self.trials]
        return [point if self.scores[point].objective < math.inf else None for point in best]

    def _explain(self, losses: Sequence[float], low: int, high: int) -> str:
        rates = f"from {self.space.rate_at(low):g} to {self.space.rate_at(high):g}"
        if min(losses) == math.inf:
            return f"it failed at every rate {rates}"
        if _is_no_worse(max(losses), min(losses)):
            return f"it scored the same at every rate {rates}"
        return f"its best rate is not enclosed by those {rates}"


def _open_ends(losses: Sequence[float]) -> tuple[bool, bool]:
    """Whether a better rate may lie below, and above, rates that gave these losses."""
    best = min(losses)
    if best == math.inf:
        return True, False
    tied = [_is_no_worse(loss, best) for loss in losses]
    # Under the best rate the loss falls steadily. Far over it, a dead network can give a dip.
    lowest = losses[: SCAN_MARGIN + 1]
    is_steady = max(lowest) < math.inf and all(
        _is_no_worse(b, a) for a, b in itertools.pairwise(lowest)
    )
    return any(tied[:SCAN_MARGIN]) or not is_steady, any(tied[-SCAN_MARGIN:])


def _is_no_worse(loss: float, other: float) -> bool:
    return loss <= other + TIE * abs(other)


class SingleTuning(Tuning):
    """Finishes a comparison of format 1, which tunes once and trains the winner on each seed."""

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
    """Returns the override at a share of the axis. Rates that lie far apart get two digits."""
    text = axis.at(share)
    if isinstance(axis, Span) and axis.log and (axis.high / axis.low) ** (1 / count) > 1.25:
        return axis.override(float(f"{float(text.rpartition('=')[2]):.2g}"))
    return text
