"""How often `pipeline compare` gives each verdict, on simulated scores whose truth is known.

python benchmarks/verdicts.py [--repeats N]
"""

import argparse
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline.compare.verdict import NO_DIFFERENCE, Scores, Verdict, is_narrow, judge, overall

ROWS = 10_000
Array = NDArray[np.float64]
Noise = Callable[[np.random.Generator, tuple[int, ...]], Array]


def normal(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return random.normal(size=shape)


def heavy_tailed(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return random.standard_t(2, size=shape)


def skewed(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return random.lognormal(size=shape)


def sometimes_stuck(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return normal(random, shape) + 50 * (random.random(shape) < 0.2)


def sometimes_diverged(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.where(random.random(shape) < 0.2, np.nan, normal(random, shape))


def whole_rows(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Like an accuracy on few rows, which ties often."""
    return 100 / 180 * (random.binomial(4, 0.5, shape) - 2)


@dataclass(frozen=True)
class World:
    noise: Noise = normal
    """Of a run's score, in units of one standard deviation of `normal`."""
    optimizers: int = 2
    experiments: int = 1
    gap: float = 0.0
    """How much higher the last optimizer's loss really is."""
    gap_on: int | None = None
    """On how many of the experiments; null for all."""
    rows: int = ROWS
    is_tuned: bool = False
    """Each optimizer first picks the best of 9 rates, by one noisy trial of each."""
    heeds_warning: bool = False
    """A verdict that comes with the warning of a narrow gap does not count."""


def simulate(world: World, seeds: int, repeats: int, seed: int = 0) -> Counter[str]:
    """Counts the last optimizer's overall verdicts, and `any` when any optimizer got one."""
    random = np.random.default_rng(seed)
    shape = (repeats, world.experiments, world.optimizers, seeds)
    # Every optimizer meets the same seed, and so part of the same luck.
    losses = 100 + world.noise(random, shape) + random.normal(size=(*shape[:2], 1, seeds))
    losses[:, : world.gap_on, -1] += world.gap
    if world.is_tuned:
        cost = np.arange(-4, 5) ** 2  # One step from the best rate costs one deviation.
        losses += cost[(cost + normal(random, (*shape[:3], 9))).argmin(-1)][..., None]
    comparisons = (world.optimizers - 1) * world.experiments

    def verdict(scores: Scores, first: Scores) -> Verdict:
        if world.heeds_warning and is_narrow(scores, first):
            return NO_DIFFERENCE
        return judge(scores, first, "min", world.rows, comparisons).verdict

    counts: Counter[str] = Counter()
    for experiments in np.where(np.isnan(losses), None, losses).tolist():
        others = range(1, world.optimizers)
        verdicts = [overall(verdict(e[n], e[0]) for e in experiments) for n in others]
        counts[verdicts[-1]] += 1
        counts["any"] += set(verdicts) != {NO_DIFFERENCE}
    return counts


EQUAL = {
    "2 optimizers": World(),
    "4 optimizers": World(optimizers=4),
    "4 optimizers, 3 experiments": World(optimizers=4, experiments=3),
    "heavy tails": World(heavy_tailed),
    "skewed scores": World(skewed),
    "accuracy on 180 rows": World(whole_rows, rows=180),
    "a fifth of the runs get stuck": World(sometimes_stuck),
    "a fifth of the runs diverge": World(sometimes_diverged),
    "the same, 4 optimizers, 3 experiments": World(sometimes_diverged, 4, 3),
    "tuned apart, with independent luck": World(is_tuned=True),
    "the same, with no warning of a narrow gap": World(is_tuned=True, heeds_warning=True),
}
WORSE = {
    "by 1 sd": World(gap=1),
    "by 2 sd": World(gap=2),
    "by 4 sd": World(gap=4),
    "by 4 sd, 4 optimizers": World(gap=4, optimizers=4),
    "by 4 sd on all of 3 experiments": World(gap=4, experiments=3),
    "by 4 sd on 1 of 3 experiments": World(gap=4, experiments=3, gap_on=1),
    "by 4 sd, and a fifth of all runs diverge": World(sometimes_diverged, gap=4),
    "it diverges on every seed": World(gap=np.nan),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=10_000)
    repeats, counts = parser.parse_args().repeats, (2, 3, 5, 10)
    for title, worlds, outcome in (
        ("equal: any called different", EQUAL, "any"),
        ("worse: found", WORSE, "worse"),
    ):
        print(f"\n| {title} | " + " | ".join(f"{seeds} seeds" for seeds in counts) + " |")
        print("| --- " * (1 + len(counts)) + "|")
        for name, world in worlds.items():
            rates = [simulate(world, seeds, repeats)[outcome] / repeats for seeds in counts]
            print(f"| {name} | " + " | ".join(f"{rate:.1%}" for rate in rates) + " |")


if __name__ == "__main__":
    main()
