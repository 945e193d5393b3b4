"""How often `pipeline compare` gives each verdict, on simulated runs whose truth is known.

Only the training is simulated. The scan, the tuning and the test are the product's own code.

python benchmarks/verdicts.py [--repeats N]
"""

import argparse
import functools
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from pipeline.compare.command_line import DEFAULT_TRIALS
from pipeline.compare.record import ERROR_RATE, judge, overall
from pipeline.compare.tuning import RATE, Budget, Point, Score, Space, Tuning
from pipeline.core.plugin.optimizer import log_interval

ROWS = 10_000
UNTRAINED = 60
"""How far an untrained network's loss is above the best. All is in sd of a run's score."""
Noise = Callable[[random.Random], float]


def normal(draw: random.Random) -> float:
    return draw.gauss(0, 1)


def heavy_tailed(draw: random.Random) -> float:
    """Student's t with 2 degrees of freedom."""
    return normal(draw) / math.sqrt(draw.expovariate(1))


def skewed(draw: random.Random) -> float:
    return draw.lognormvariate(0, 1)


def sometimes_stuck(draw: random.Random) -> float:
    return normal(draw) + 50 * (draw.random() < 0.2)


def sometimes_diverged(draw: random.Random) -> float:
    return math.inf if draw.random() < 0.2 else normal(draw)


@dataclass(frozen=True)
class World:
    noise: Noise = normal
    """Of each run by itself. Twins share none of it, which is the hard case."""
    sharpness: float = 10
    """What a rate ten times too low costs, about."""
    cliff: float = 2
    """Runs diverge this many powers of ten above the best rate."""
    units: float = 0
    """The last optimizer's rate is multiplied by up to this power of ten, either way."""
    optimizers: int = 2
    experiments: int = 1
    gap: float = 0
    """How much higher the last optimizer's loss really is."""
    gap_on: int | None = None
    """On how many of the experiments; null for all."""
    rows: int = ROWS

    def loss(self, offset: float, draw: random.Random) -> float:
        """At a rate that is `offset` powers of ten above the best."""
        if offset > self.cliff:
            return math.inf
        cost = self.sharpness * offset**2
        if offset > 0:
            return 2 * cost + self.noise(draw)
        # A network that hardly moves has its untrained loss, and none of the noise of training.
        learned = math.exp(-cost / UNTRAINED)
        noise = min(1, 3 * learned) * self.noise(draw) if learned > 0.01 else 0
        return UNTRAINED * (1 - learned) + noise


@functools.cache
def default_space() -> Space:
    return Space([f"{RATE}={log_interval(0.001)}"])


def tuned_scores(
    world: World, best: float, gap: float, seed: int, seeds: int, draw: random.Random
) -> tuple[list[float | None] | None, int]:
    """Each seed's test score, or null if the best rate was not enclosed; and the runs it took."""
    tuning = Tuning(default_space(), seed, [Budget(DEFAULT_TRIALS, seeds)])
    tests: dict[Point, float] = {}
    for point in chain.from_iterable(chain(tuning.scan(), tuning.tune())):
        if point not in tests:
            offset = point.position - best
            loss = 100 + gap + world.loss(offset, draw)
            # Validation and test rows disagree on a trained network by half a deviation.
            tuning.scores[point] = Score(
                *[loss + normal(draw) / 2 * min(1, 10 ** (offset + 2))] * 2
            )
            tests[point] = round(loss / 100 * world.rows) * 100 / world.rows if loss < 1e9 else loss
    scores = [winner and tests[winner] for winner in tuning.winners()]
    return None if tuning.problem else scores, len(tests)


def simulate(world: World, seeds: int, repeats: int) -> Counter[str]:
    """Counts the last optimizer's overall verdicts, `any` when any optimizer was called
    different, and the `runs` of all optimizers."""
    draw, counts = random.Random(seeds), Counter[str]()
    comparisons = (world.optimizers - 1) * world.experiments
    for _ in range(repeats):
        seed, units = draw.randrange(2**31), draw.uniform(-world.units, world.units)
        verdicts = []
        for number in range(world.experiments):
            best, gap = draw.uniform(-1, 1), world.gap * (number < (world.gap_on or math.inf))
            sides = [(best, 0.0)] * (world.optimizers - 1) + [(best + units, gap)]
            tuned = [tuned_scores(world, *side, seed, seeds, draw) for side in sides]
            (first, *others), runs = zip(*tuned, strict=True)
            counts["runs"] += sum(runs)
            verdicts.append(
                [
                    judge(own, first, "min", world.rows, comparisons, ERROR_RATE).verdict
                    if own and first
                    else "no verdict"
                    for own in others
                ]
            )
        counts[overall(row[-1] for row in verdicts)] += 1
        counts["any"] += bool({"better", "worse"} & set(chain(*verdicts)))
    return counts


EQUAL = {
    "the same units": World(),
    "units up to a million times apart": World(units=6),
    "the same, and a flat optimum": World(units=6, sharpness=1),
    "the same, and a sharp optimum": World(units=6, sharpness=100),
    "the same, and divergence just over the best rate": World(units=6, cliff=0.1),
    "the same, and heavy tails": World(heavy_tailed, units=6),
    "the same, and skewed scores": World(skewed, units=6),
    "the same, and scores in steps of 0.6 sd": World(units=6, rows=180),
    "the same, and a fifth of the runs get stuck": World(sometimes_stuck, units=6),
    "the same, and a fifth of the runs diverge": World(sometimes_diverged, units=6),
    "the same, 3 optimizers and 2 experiments": World(units=6, optimizers=3, experiments=2),
}
WORSE = {
    "by 1 sd": World(gap=1, units=6),
    "by 2 sd": World(gap=2, units=6),
    "by 4 sd": World(gap=4, units=6),
    "by 4 sd, with a sharp optimum": World(gap=4, units=6, sharpness=100),
    "by 4 sd, and a fifth of the runs diverge": World(sometimes_diverged, gap=4, units=6),
    "by 4 sd on 1 of 4 experiments": World(gap=4, units=6, experiments=4, gap_on=1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2000)
    repeats = parser.parse_args().repeats
    for title, worlds, outcome, counts in (
        ("equal: called different", EQUAL, "any", (2, 3, 5, 10, 30)),
        ("worse: found", WORSE, "worse", (3, 5, 10)),
    ):
        header = [title, *(f"{seeds} seeds" for seeds in counts), "no verdict", "runs"]
        print(f"\n| {' | '.join(header)} |\n{'| --- ' * len(header)}|")
        for name, world in worlds.items():
            found = {seeds: simulate(world, seeds, repeats) for seeds in counts}
            rates = [found[seeds][outcome] for seeds in counts] + [found[5]["no verdict"]]
            runs = found[5]["runs"] / repeats / world.optimizers / world.experiments
            cells = [name, *(f"{count / repeats:.1%}" for count in rates), f"{runs:.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
