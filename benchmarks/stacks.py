"""The time of one trial's step under `trainer=stacked`, batched and not, by the network's width.

    python benchmarks/stacks.py [--repeats 3] [--accelerator gpu] [--widths 32 128 ...]

The network has two hidden layers on Adult's 107 inputs, with batch 128 and AdamW, on one thread.
The peak is the best rate that a product of two large float32 matrices reaches on that thread,
with torch's default kernel or with oneDNN's, whichever is faster.
"""

import argparse
import contextlib
import functools
import itertools
import statistics
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch
from measure import in_turn

from pipeline import run
from pipeline.components.models.build import load_data
from pipeline.components.trainers.stacked.specs import Stacked
from pipeline.core.config.compose import Composer
from pipeline.store import tracking

INPUTS, BATCH, TRIALS = 107, 128, 16
WIDTHS = (32, 128, 256, 512, 1024)
RUN = ["data=arrays", "data.path=rows.npz", "trainer=stacked", "trainer.threads=1"]
RUN += ["objective=train/loss", "eval=[]", "monitor=[]", "exporter=[]"]
NUMBERS = itertools.count()


def operations(width: int) -> int:
    """In a step's matrix products: forward, for the weights' gradients, and for the inputs'."""
    later = width * width + width * 2
    return 2 * BATCH * (2 * INPUTS * width + 3 * later)


def peak_rates(device: str) -> dict[str, float]:
    size = 512 if device == "cpu" else 8192
    matrix = torch.randn(size, size, device=device)
    kernels = {"default": lambda: matrix @ matrix}
    if device == "cpu" and torch.backends.mkldnn.is_available():
        linear = torch.ops.mkldnn._linear_pointwise
        kernels["oneDNN"] = lambda: linear(matrix, matrix, None, "none", [], "")

    def best_rate(product) -> float:
        return 2 * size**3 / min(timeit.repeat(lambda: product()[0, 0].item(), repeat=50, number=1))

    return {name: best_rate(product) for name, product in kernels.items()}


def step_seconds(overrides: list[str], width: int, trials: int) -> float:
    composer, steps = Composer(), max(10, min(2000, int(2e10 / operations(width))) // trials)
    overrides = [*RUN, *overrides, f"model.hidden=[{width},{width}]", f"trainer.max_steps={steps}"]
    configs = [composer.config([*overrides, f"seed={seed}"]) for seed in range(trials)]
    data = load_data(configs[0])
    jobs = [
        run.RunJob(config, Path(f"run{next(NUMBERS)}"), data, export=False) for config in configs
    ]
    results = [result for _, result in run.train_together(jobs)]
    assert all(result.steps == steps for result in results), results[0].error
    # The later ones' clocks go on while the first are scored.
    return results[0].training_seconds / steps / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    rates = peak_rates(Stacked(accelerator=options.accelerator).device_type())
    peak, shown = max(rates.values()), [f"{name} {rate / 1e9:.0f}" for name, rate in rates.items()]
    print(f"\nA trial's step in a stack of {TRIALS}; peaks in GFLOP/s: {', '.join(shown)}")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        tracking.shared_sender(),
    ):
        random = np.random.default_rng(0)
        rows = random.normal(size=(32_000, INPUTS)).astype(np.float32)
        np.savez("rows.npz", x=rows, y=random.integers(2, size=len(rows)))
        device, slower = f"trainer.accelerator={options.accelerator}", []
        for width in options.widths:
            batched = [device, "trainer.batched=true"]
            sides = {
                "batched": (batched, width, TRIALS),
                # Any loss of the user's own goes through vmap.
                "through vmap": ([*batched, "model.loss=torch.nn.CrossEntropyLoss"], width, TRIALS),
                "one by one": ([device, "trainer.batched=false"], width, 1),
            }
            with contextlib.redirect_stdout(None):
                calls = {name: functools.partial(step_seconds, *how) for name, how in sides.items()}
                times = in_turn(calls, options.repeats)
            median = {name: statistics.median(values) for name, values in times.items()}
            shown = ", ".join(f"{name} {value * 1000:.2f} ms" for name, value in median.items())
            share = operations(width) / median["batched"] / peak
            print(f"  2x{width}: {shown}; batched reaches {share:.0%} of the peak", flush=True)
            slower += [width] * (median["batched"] >= median["one by one"])
    print(f"  Batching stops paying at width {slower[0]}" if slower else "  Batching always paid")


if __name__ == "__main__":
    main()
