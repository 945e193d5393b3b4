"""Checks that 10 times the rows, steps or trials take at most 11 times as long, in flat memory.

    python benchmarks/scaling.py [--repeats 1] [--only rows steps trials grid]

Times leave out the imports, which would flatter the ratios: each is less that of a tiny job.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from measure import HERE, PIPELINE, in_turn, megabytes, seconds, show, show_ratio

TRAIN = (*PIPELINE, "train", "exporter=[]", "~monitor.early_stopping")
SIZES = {"rows": (2_000, 500_000), "steps": (1, 5_000), "trials": (2, 30)}
CHECKS = (*SIZES, "grid")


def rows(folder: Path, count: int) -> list[str]:
    """One streamed epoch."""
    seconds(HERE / "generate.py", path := folder / f"{count}.csv", count)
    table = ["data=table", f"data.path={path}", "data.target=income", "data.stream=true"]
    return [*table, "data.batch_size=1024", "trainer.max_epochs=1"]


def steps(_: Path, count: int) -> list[str]:
    return [f"trainer.max_steps={count}", "trainer.threads=1"]


def trials(_: Path, count: int) -> list[str]:
    """Of ten steps each, so that nearly all that is timed is the sweep's own cost."""
    return ["-m", f"seed=range({count})", "trainer.max_steps=10", "model.hidden=[8]"]


def scale(job: Callable[[Path, int], list[str]], repeats: int) -> None:
    tiny, small = SIZES[job.__name__]
    counts = {"tiny": tiny, f"{small:,}": tiny + small, f"{10 * small:,}": tiny + 10 * small}
    with tempfile.TemporaryDirectory() as folder:
        commands = {name: (*TRAIN, *job(Path(folder), count)) for name, count in counts.items()}
        times = in_turn({n: functools.partial(seconds, *c) for n, c in commands.items()}, repeats)
        del commands["tiny"]
        peaks = {name: [megabytes(*command)] for name, command in commands.items()}
    start = times.pop("tiny")
    times = {name: [a - b for a, b in zip(times[name], start, strict=True)] for name in times}
    show(f"Time by {job.__name__}", times, "s")
    show_ratio(times, *reversed(times), at_most=11)
    show(f"Peak memory by {job.__name__}", peaks, "MB")
    show_ratio(peaks, *reversed(peaks))


def first_progress(side: int) -> dict[str, float]:
    """When a grid of side x side points prints its first line, and when a first trial has ended."""
    axes = [f"seed=range({side})", f"optimizer.weight_decay=range(0,{side / 1000},0.001)"]
    command = [sys.executable, *TRAIN, "-m", *axes, "trainer.max_steps=10", "model.hidden=[8]"]
    times, began = {}, time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as project,
        subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, text=True) as process,
    ):
        for line in process.stdout:
            times.setdefault("line", time.perf_counter() - began)
            if line.startswith("[1/"):
                times["trial"] = time.perf_counter() - began
                process.terminate()
    return times


def large_grid(repeats: int) -> None:
    sides = {"4 points": 2, "90,000 points": 300}
    runs = {name: [first_progress(side) for _ in range(repeats)] for name, side in sides.items()}
    for event in ("line", "trial"):
        times = {name: [run[event] for run in own] for name, own in runs.items()}
        show(f"Time to a grid's first {event}", times, "s")
        show_ratio(times, *reversed(times))


def compare(repeats: int, only: Sequence[str] = CHECKS) -> None:
    for job in (rows, steps, trials):
        if job.__name__ in only:
            scale(job, repeats)
    if "grid" in only:
        large_grid(repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    compare(**vars(parser.parse_args()))
