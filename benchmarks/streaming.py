"""Checks that a streamed table takes flat memory, and at most 11x the time for 10x the rows.

    python benchmarks/streaming.py [--rows 500000] [--repeats 3] [--format csv]

Each measurement is a fresh process that loads a generated table and reads one shuffled epoch of
its training rows. The time leaves out imports, which would flatter the ratio.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FACTOR = 10
TIME_LIMIT = 11
MEMORY_LIMIT = 1.15
PART_ROWS = 100_000


def make_table(path: str, rows: int) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    random = np.random.default_rng(0)

    def part(count: int) -> pa.Table:
        columns = {f"number{n}": random.normal(size=count).round(4) for n in range(6)}
        for size in (3, 8, 20, 5000):
            values = pa.array([f"value-{value}" for value in range(size)])
            columns[f"category{size}"] = values.take(random.integers(0, size, count))
        return pa.table(columns | {"label": np.where(columns["number0"] > 0, "high", "low")})

    writer = pyarrow.csv.CSVWriter if path.endswith(".csv") else pyarrow.parquet.ParquetWriter
    with writer(path, part(1).schema) as file:
        for first in range(0, rows, PART_ROWS):
            file.write_table(part(min(PART_ROWS, rows - first)))


def measure(path: str) -> dict[str, float]:
    import pandas  # noqa: F401  Arrow would import it inside the timed part.

    from pipeline.data.table.load import load
    from pipeline.data.table.specs import Table
    from pipeline.plugin.data import DataContext, Plan

    started = time.perf_counter()
    train = load(Table(path=path, target="label", stream=True), DataContext()).splits["train"]
    loaded = time.perf_counter()
    seen = sum(batch.rows for batch in train.batches(Plan(128, training=True, shuffle=True)))
    ended = time.perf_counter()
    assert seen == train.rows
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "load s": loaded - started,
        "epoch s": ended - loaded,
        "total s": ended - started,
        "peak MiB": peak / (2**20 if sys.platform == "darwin" else 2**10),
    }


def in_child(*arguments: object) -> bytes:
    """Linux counts a parent's memory into its child's peak, so the parent does nothing heavy."""
    return subprocess.check_output([sys.executable, __file__, *map(str, arguments)])


def compare(rows: int, repeats: int, suffix: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        paths = {size: Path(folder, f"{size}.{suffix}") for size in (rows, FACTOR * rows)}
        for size, path in paths.items():
            in_child("--make", path, "--rows", size)
        rounds = [
            {size: json.loads(in_child("--measure", path)) for size, path in paths.items()}
            for _ in range(repeats)
        ]
        medians = []
        for size, path in paths.items():
            keys = rounds[0][size]
            medians.append({k: statistics.median(each[size][k] for each in rounds) for k in keys})
            figures = "  ".join(f"{value:7.2f} {key}" for key, value in medians[-1].items())
            print(f"{size:>11,} rows {path.stat().st_size / 2**20:6.0f} MiB  {figures}")
    seconds, memory = (medians[1][key] / medians[0][key] for key in ("total s", "peak MiB"))
    print(f"time {seconds:.2f}x (limit {TIME_LIMIT}), memory {memory:.2f}x (limit {MEMORY_LIMIT})")
    return seconds <= TIME_LIMIT and memory <= MEMORY_LIMIT


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=500_000, help="of the smaller table")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--make", help=argparse.SUPPRESS)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.make:
        make_table(options.make, options.rows)
    elif options.measure:
        print(json.dumps(measure(options.measure)))
    else:
        sys.exit(0 if compare(options.rows, options.repeats, options.format) else 1)
