"""Measures the product against what users run today. `make bench` runs this.

    python benchmarks/targets.py [ADULT.csv] [accelerator=gpu] [--repeats 3] [--only run sweep ...]

The workload is Adult, a 2x128 MLP (2x32 in `narrow`), batch 128, 5 epochs, validation after each
and no exports. Without a path, a generated table of Adult's shape stands in. It needs Linux.
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import predict
import scaling
from measure import HERE, PIPELINE, in_turn, megabytes, seconds, show, show_ratio

PARTS = ("startup", "default", "run", "sweep", "narrow", "steps", "stacks", "predict", "scaling")
ADULT_ROWS = 32_561
RATES = "0.0003,0.001,0.003,0.01"
BASELINES = HERE / "baselines"


def commands(
    table: Path,
    accelerator: str,
    rates: str,
    seeds: str,
    width: int = 128,
    folder: Path = BASELINES,
) -> dict[str, list[object]]:
    ours = [*PIPELINE, "train", "data=table", f"data.path={table}", "data.target=income"]
    ours += [f"model.hidden=[{width},{width}]", "trainer.max_epochs=5", "exporter=[]"]
    stock = [folder / "stock.py", f"path={table}", f"accelerator={accelerator}"]
    device = "cuda" if accelerator == "gpu" else "cpu"
    return {
        "pipeline": [
            *ours,
            f"trainer.accelerator={accelerator}",
            f"optimizer.lr={rates}",
            f"seed={seeds}",
        ],
        "stock": [*stock, f"lr={rates}", f"seed={seeds}"],
        "plain": [folder / "plain.py", table, device, rates, seeds],
    }


def baselines_of_width(width: int, scratch: Path) -> Path:
    """A copy of the baselines that differs only in the width of the hidden layers."""
    folder = shutil.copytree(BASELINES, scratch / f"baselines-{width}")
    before, marker, network = (folder / "adult.py").read_text().partition("def network")
    assert network.count("128") == 4
    (folder / "adult.py").write_text(before + marker + network.replace("128", str(width)))
    return folder


def measure(title: str, sides: dict[str, list[object]], repeats: int) -> dict[str, list[float]]:
    times = in_turn({n: functools.partial(seconds, *c) for n, c in sides.items()}, repeats)
    show(title, times, "s")
    return times


def startup(repeats: int) -> None:
    sides = {
        "import torch": lambda: seconds("-c", "import torch"),
        "--help": lambda: seconds(*PIPELINE, "train", "--help"),
        "plugins": lambda: seconds(*PIPELINE, "plugins"),
        "a config error": lambda: seconds(*PIPELINE, "train", "optimizer.lrr=1", status=2),
    }
    times = in_turn(sides, 2 * repeats + 1)
    show("Start-up", times, "s")
    for name in list(sides)[1:]:
        show_ratio(times, name, "import torch", at_most=0.5)


def default_run(repeats: int) -> None:
    sides = {"pipeline": [*PIPELINE, "train"], "import": ["-c", "import pytorch_lightning"]}
    times = measure("`pipeline train`, and importing Lightning", sides, 2 * repeats + 1)
    show_ratio(times, "pipeline", "import", at_most=1.6)


def one_run(table: Path, accelerator: str, repeats: int) -> None:
    sides = commands(table, accelerator, "0.001", "0")
    peaks = {name: [megabytes(*command)] for name, command in sides.items()}
    times = measure("One run, on a new store", sides, 2 * repeats + 1)
    show_ratio(times, "stock", "pipeline", at_least=2.3)
    show_ratio(times, "pipeline", "plain")
    show("Its peak memory", peaks, "MB")
    show_ratio(peaks, "pipeline", "stock", at_most=1)


def sweep(
    table: Path, accelerator: str, repeats: int, scratch: Path, memory: bool, narrow: bool
) -> None:
    """Ours names no trainer, as a user's first sweep would."""
    seeds, width = (16, 32) if narrow else (8, 128)
    # Stock's workers crash on a new store, so it gets a ready one. Ours makes its own.
    store = f"sqlite:///{scratch}/stock.db"
    seconds("-c", f"import mlflow; mlflow.MlflowClient({store!r})", folder=scratch)
    listed = ",".join(map(str, range(seeds)))
    sides = commands(table, accelerator, RATES, listed, width, baselines_of_width(width, scratch))
    sides["pipeline"] += ["-m"]
    cores = len(os.sched_getaffinity(0))
    sides["stock"] += [
        f"store={store}",
        "hydra/launcher=joblib",
        f"hydra.launcher.n_jobs={cores}",
        "-m",
    ]
    if accelerator == "gpu":
        sides["4 trials a GPU"] = [*sides["pipeline"], "hydra.launcher.trials_per_gpu=4"]
        sides["lightning"] = [*sides["pipeline"], "trainer=lightning"]
    times = measure(f"A sweep of {4 * seeds} trials, 2x{width}", sides, repeats)
    show_ratio(times, "stock", "pipeline", at_least=13 if narrow else 6)
    show_ratio(times, "pipeline", "plain", at_most=0.7 if narrow else 0.9)
    if memory:
        peaks = {name: [megabytes(*command)] for name, command in sides.items()}
        show("Its peak memory", peaks, "MB")
        show_ratio(peaks, "pipeline", "stock", at_most=0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", metavar="ADULT.csv | accelerator=gpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--no-memory", action="store_true", help="skip the sweeps' peak memory")
    options = parser.parse_args()
    accelerator = "gpu" if "accelerator=gpu" in options.words else "cpu"
    paths = [word for word in options.words if word != f"accelerator={accelerator}"]
    if paths and not Path(paths[0]).is_file():
        parser.error(f"there is no file '{paths[0]}'")
    repeats = options.repeats
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(paths[0]).absolute() if paths else Path(scratch, "generated.csv")
        if not paths:
            seconds(HERE / "generate.py", table, ADULT_ROWS)
        print(f"{table.name} on the {accelerator}, {len(os.sched_getaffinity(0))} cores; medians")
        device = f"--accelerator={accelerator}"

        def script(name: str, rounds: int) -> None:
            """In a process of its own, since it imports torch."""
            subprocess.run([sys.executable, HERE / name, f"--repeats={rounds}", device], check=True)

        a_sweep = functools.partial(
            sweep, table, accelerator, repeats, Path(scratch), not options.no_memory
        )
        parts = {
            "startup": lambda: startup(repeats),
            "default": lambda: default_run(repeats),
            "run": lambda: one_run(table, accelerator, repeats),
            "sweep": lambda: a_sweep(narrow=False),
            "narrow": lambda: a_sweep(narrow=True),
            "steps": lambda: script("steps.py", 2 * repeats + 1),
            "stacks": lambda: script("stacks.py", repeats),
            "predict": lambda: predict.compare(2 * repeats + 1),
            "scaling": lambda: scaling.compare(repeats),
        }
        for name in options.only:
            parts[name]()


if __name__ == "__main__":
    main()
