"""Checks that a sweep's time grows no faster than its trials, and that its memory stays flat.

    python benchmarks/sweep_scaling.py [--trials 30] [--repeats 1] [--search]

Runs sweeps of N and of 10 N tiny trials in turn, with tracking and checkpoints on. The trials
train for ten steps, so nearly all that is timed is the sweep's own cost.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "pipeline", "train", "-m", "hydra.sweep.dir=sweep"]
TINY = ["trainer.max_steps=10", "model.hidden=[8]", "exporter=[]"]
ROLES = ("sweep", "trial", "sender")


def measure(trials, search):
    """Seconds, and the peak resident megabytes of each kind of process."""
    space = [f"seed=range({trials})"]
    if search:
        space = ["hydra/sweeper=search", f"hydra.sweeper.n_trials={trials}"]
        space.append("optimizer.lr=tag(log,interval(1e-4,1e-1))")
    environment = {"MLFLOW_DISABLE_TELEMETRY": "true", **os.environ}
    environment.pop("MLFLOW_TRACKING_URI", None)
    peaks = dict.fromkeys(ROLES, 0.0)
    with tempfile.TemporaryDirectory() as project:
        began = time.perf_counter()
        sweep = psutil.Popen(
            [*COMMAND, *TINY, *space], cwd=project, env=environment, stdout=subprocess.DEVNULL
        )
        while sweep.poll() is None:
            with contextlib.suppress(psutil.Error):
                for process in [sweep, *sweep.children()]:
                    is_fork = process.cmdline() == sweep.cmdline()
                    role = "sweep" if process is sweep else "trial" if is_fork else "sender"
                    peaks[role] = max(peaks[role], process.memory_info().rss / 1e6)
            time.sleep(0.2)
        whole = time.perf_counter() - began
        if sweep.returncode:
            raise SystemExit("The sweep failed.")
        summary = json.loads(Path(project, "sweep/sweep.json").read_text())
    return {
        "whole process, s": whole,
        "without the start, s": summary["ended_at"] - summary["started_at"],
        **{f"{role}, MB": peak for role, peak in peaks.items()},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--search", action="store_true", help="TPE in place of a grid")
    options = parser.parse_args()
    sizes = (options.trials, 10 * options.trials)
    rounds = [[measure(size, options.search) for size in sizes] for _ in range(options.repeats)]

    print(f"{'trials':<22}{sizes[0]:>8}{sizes[1]:>8}{'ratio':>8}")
    for name in rounds[0][0]:
        small, large = (statistics.median(both[side][name] for both in rounds) for side in (0, 1))
        print(f"{name:<22}{small:>8.1f}{large:>8.1f}{large / small:>8.2f}")


if __name__ == "__main__":
    main()
