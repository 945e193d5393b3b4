"""How often the interval of a speed-up covers the truth, on simulated runs and on real twins.

python benchmarks/speedups.py [--repeats N]
python benchmarks/speedups.py --twins BLOCKS [--keep DIR]

In the simulation only the training is made up. The tuning and the estimate are the product's own.
A block of twins is one real comparison of AdamW with three copies whose rates have other units.
Its six pairs share runs; blocks do not.
"""

import argparse
import contextlib
import itertools
import math
import os
import random
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import twins
import verdicts

from pipeline.cli import main as run_command
from pipeline.compare.record import ERROR_RATE, Ratio, read_comparison
from pipeline.compare.speedup import ScoreCurves
from pipeline.compare.studies import format_ratio

ROWS = 10**6
TWINS_WORKLOAD = (
    "data=generated data.problem=friedman data.rows=4000 data.validation=0.2 data.test=0.4 "
    "data.batch_size=64 model.hidden=[16] trainer.max_steps=20,40,80 scheduler=wsd "
    "--trials 4 --seeds 4"
)


def power_law(steps: float) -> float:
    return (steps / 100) ** -0.5


def with_a_knee(steps: float) -> float:
    """Falls slowly at first, then fast, and then levels off."""
    return 1 / (1 + (steps / 300) ** 2)


@dataclass(frozen=True)
class World:
    ratio: float = 1.5
    """The true speed-up."""
    budgets: tuple[int, ...] = (100, 200, 400, 800)
    curve: Callable[[float], float] = power_law
    fall: float = 30
    """How far the baseline's loss falls from the first budget to the last, in sd of a run."""
    noise: verdicts.Noise = verdicts.normal
    shared: float = 0
    """The sd of the luck that a seed gives to one optimizer at all budgets, as a trunk does."""

    def loss(self, steps: float) -> float:
        first, last = self.curve(self.budgets[0]), self.curve(self.budgets[-1])
        return self.fall * self.curve(steps) / (first - last)


def tuned_scores(world: World, speed: float, seeds: int, draw: random.Random) -> np.ndarray | None:
    """Returns the winners' scores by budget and seed, or None if a best rate was not found."""
    runs, seed = verdicts.World(world.noise, rows=ROWS), draw.randrange(2**31)
    best, rows = draw.uniform(-1, 1), []
    for steps in world.budgets:
        # The best rate falls as the budget grows.
        rate = best - 0.3 * math.log10(steps / 100)
        scores, _ = verdicts.tuned_scores(runs, rate, world.loss(speed * steps), seed, seeds, draw)
        if scores is None:
            return None
        rows.append(scores)
    return np.array(rows) + [world.shared * verdicts.normal(draw) for _ in range(seeds)]


def covers(found: Ratio, truth: float) -> bool:
    return (found.low or 0) <= truth <= (found.high or math.inf)


def simulate(world: World, seeds: int, repeats: int) -> dict[str, float]:
    """Returns the coverage over all budgets and at the worst one, and the typical interval."""
    draw, overall, at_budgets = random.Random(seeds), [], []
    while len(overall) < repeats:
        own, base = (tuned_scores(world, speed, seeds, draw) for speed in (world.ratio, 1))
        if own is not None and base is not None:
            curves = ScoreCurves(world.budgets, own, base, ROWS, ERROR_RATE)
            overall.append(curves.overall())
            at_budgets.append([curves.at_budget(n) for n in range(len(world.budgets))])

    def coverage(ratios: list[Ratio]) -> float:
        return statistics.fmean(covers(found, world.ratio) for found in ratios)

    return {
        "overall": coverage(overall),
        "worst budget": min(coverage(list(ratios)) for ratios in zip(*at_budgets, strict=True)),
        "low": statistics.median(found.low or 0 for found in overall),
        "high": statistics.median(found.high or math.inf for found in overall),
    }


WORLDS = {
    "1": World(1),
    "1.5": World(),
    "3": World(3),
    "0.5": World(0.5),
    "12, beyond the budgets": World(12),
    "1.5, three budgets 4 times apart": World(budgets=(100, 400, 1600)),
    "1.5, a tenth of the noise": World(fall=300),
    "2.5, a tenth of the noise, three budgets 4 times apart": World(
        2.5, (100, 400, 1600), fall=300
    ),
    "1.5, a tenth of the noise, a curve with a knee": World(curve=with_a_knee, fall=300),
    "1.5, ten times the noise": World(fall=3),
    "1.5, luck shared by all budgets": World(shared=3),
    "1.5, heavy tails": World(noise=verdicts.heavy_tailed),
    "1.5, skewed scores": World(noise=verdicts.skewed),
}


def show_simulation(repeats: int) -> None:
    header = ["true speed-up", "3 seeds", "5 seeds", "worst budget", "median interval"]
    print(f"| {' | '.join(header)} |\n{'| --- ' * len(header)}|")
    for name, world in WORLDS.items():
        found = {seeds: simulate(world, seeds, repeats) for seeds in (3, 5)}
        shares = [each["overall"] for each in found.values()]
        shares.append(min(each["worst budget"] for each in found.values()))
        interval = f"{found[5]['low']:.2f} to {found[5]['high']:.2f}"
        print(f"| {name} | {' | '.join(f'{s:.1%}' for s in shares)} | {interval} |", flush=True)


def twin_speedups(block: int) -> list[Ratio]:
    """Compares four twins in the current project, and returns the speed-up of each pair."""
    draw, folder = random.Random(block), Path("runs", str(block))
    units = [1.0, *(10 ** draw.uniform(-1, 1) for _ in range(3))]
    words = [word for n, u in enumerate(units) for word in (f"t{n}:twin", f"t{n}.units={u:.3g}")]
    words = ["compare", *words, *TWINS_WORKLOAD.split(), f"seed={100 * block}", "-o", str(folder)]
    with Path(f"{block}.log").open("a") as log, contextlib.redirect_stdout(log):
        if run_command(["resume", str(folder)] if folder.exists() else words):
            raise SystemExit(f"Block {block} failed.")
    budgets = read_comparison(folder).experiments
    scores = [
        np.array([[run.test for run in each.optimizers[label].seeds] for each in budgets])
        for label in budgets[0].optimizers
        if not any(each.optimizers[label].why_no_speedup for each in budgets)
    ]
    steps, rows = [each.steps for each in budgets], budgets[0].test_rows
    pairs = itertools.combinations(scores, 2)
    return [ScoreCurves(steps, own, base, rows, ERROR_RATE).overall() for base, own in pairs]


def show_twins(blocks: int, keep: Path | None) -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    found = []
    with tempfile.TemporaryDirectory() as temporary:
        project = keep or Path(temporary)
        (project / "plugins").mkdir(parents=True, exist_ok=True)
        (project / "plugins/twin.py").write_text(twins.PLUGIN)
        with contextlib.chdir(project):
            for block in range(blocks):
                pairs = twin_speedups(block)
                found += pairs
                print(f"block {block}: {', '.join(map(format_ratio, pairs))}", flush=True)
    print(f"{sum(covers(ratio, 1) for ratio in found)} of {len(found)} intervals cover 1.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=300)
    parser.add_argument("--twins", type=int, metavar="BLOCKS", help="train real twins instead")
    parser.add_argument("--keep", type=Path, help="train here, and go on from what it holds")
    arguments = parser.parse_args()
    if arguments.twins:
        show_twins(arguments.twins, arguments.keep)
    else:
        show_simulation(arguments.repeats)


if __name__ == "__main__":
    main()
