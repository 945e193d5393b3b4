"""The protocol for one optimizer on one experiment: find the rate's range, then tune on each seed.

Each seed has a tuning and a winner of its own, so the winners' spread holds the tuning's luck.
This module only decides what to train, which lets a simulation run it too.
"""

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from pipeline.compare.points import RATE, Point, Space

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


class Budget(NamedTuple):
    trials: int
    seeds: int


class Score(NamedTuple):
    """On validation data. Lower is better, and a failed run has infinity."""

    objective: float = math.inf
    loss: float = math.inf


class Tuning:
    """`scan` and `tune` yield rounds of points, and expect their `scores` before they go on."""

    def __init__(self, space: Space, seed: int, budgets: Sequence[Budget]) -> None:
        """`budgets` has the first one, and one for each extension."""
        self.space, self.seed, self.budgets = space, seed, budgets
        self.scores: dict[Point, Score] = {}
        self.centre = 0.0
        """The position of the middle of the rate's range."""
        self.trials: list[list[Point]] = []
        """For each seed, those within the final range. Only they can win, so that an optimizer
        whose range took longer to find has no more chances than another."""
        self.problem: str | None = None
        """Why the best rate is not enclosed."""
        self.moves_range = space.rate is not None and budgets[-1].trials > 1

    def scan(self) -> Iterator[list[Point]]:
        """Tries powers of ten on the base seed, until the best one is enclosed.

        It goes by the loss, which has a slope where an accuracy is only noise around chance.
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
        """The space as Hydra's sweeps, with the rate's range where it ended."""
        if not self.moves_range:
            return self.space.sweeps
        ends = [self.centre + side * self.space.width / 2 for side in (-1, 1)]
        low, high = map(self.space.rate_at, ends if self.trials else self._scanned)
        return self.space.sweeps | {RATE: f"tag(log, interval({low:g}, {high:g}))"}

    def winners(self) -> list[Point | None]:
        """For each seed; null where every trial failed."""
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
    is_steady = max(lowest) < math.inf and all(_is_no_worse(b, a) for a, b in pairwise(lowest))
    return any(tied[:SCAN_MARGIN]) or not is_steady, any(tied[-SCAN_MARGIN:])


def _is_no_worse(loss: float, other: float) -> bool:
    return loss <= other + TIE * abs(other)
