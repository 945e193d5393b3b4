"""Counts the steps that pruning saves on Adult, and the quality that it keeps.

    python benchmarks/pruning.py adult.csv [--trials 24] [--epochs 10] [--seeds 0 1 2]

Each pruner gets the same quasi-random points in the same order, one at a time, so the figures
do not depend on the machine's load. A seed is the sampler's, and takes about two minutes.
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
from pathlib import Path

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

from pipeline.cli import main as pipeline

SEARCH = [
    *("hydra/sweeper=search", "hydra.sweeper.sampler=quasi_random", "hydra.launcher.n_jobs=1"),
    *("data=table", "data.target=income", "data.batch_size=512", "trainer.threads=1"),
    "exporter=[]",
    "optimizer.lr=tag(log,interval(1e-4,1e-1))",
    "optimizer.weight_decay=tag(log,interval(1e-4,1))",
    "model.dropout=interval(0,0.5)",
    "model.hidden=choice([32],[64,64],[128,128])",
]


def search(folder, overrides):
    with contextlib.redirect_stdout(io.StringIO()):
        if pipeline(["train", "-m", *SEARCH, *overrides, f"hydra.sweep.dir={folder}"]):
            raise SystemExit("The search failed.")
    return json.loads(Path(folder, "sweep.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("adult", type=lambda name: Path(name).absolute())
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    shared = [f"data.path={options.adult}", f"trainer.max_epochs={options.epochs}"]
    shared.append(f"hydra.sweeper.n_trials={options.trials}")

    print("seed  pruner   pruned   steps  saved  validation loss  test accuracy  unpruned rank")
    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project):
        for seed in options.seeds:
            for pruner in ("none", "median", "halving"):
                folder = f"{pruner}-{seed}"
                chosen = [f"hydra.sweeper.pruner={pruner}", f"hydra.sweeper.seed={seed}"]
                sweep = search(folder, [*shared, *chosen])
                steps = sum(trial["steps"] for trial in sweep["trials"])
                if pruner == "none":
                    all_steps, order = steps, [row["trials"][0] for row in sweep["ranking"]]
                saved = 1 - steps / all_steps
                pruned = sum(trial["status"] == "pruned" for trial in sweep["trials"])
                winner = json.loads(Path(folder, sweep["winner"], "result.json").read_text())
                print(
                    f"{seed:<4}  {pruner:<7}  {pruned:>6}  {steps:>6}  {saved:>5.0%}"
                    f"  {sweep['objective']:>15.4f}  {winner['metrics']['test']['accuracy']:>13.4f}"
                    f"  {order.index(sweep['winner']) + 1:>13}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
