"""Writes tables with the shape of Adult.

python benchmarks/generate.py FILE ROWS [FILE ROWS ...]
"""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

NUMBERS = (90, 16, 9999, 4000, 99)
CATEGORIES = (9, 16, 7, 15, 6, 5, 2, 42)
PART_ROWS = 100_000


def part(random: np.random.Generator, rows: int) -> pa.Table:
    columns = {f"number{n}": random.integers(0, top, rows) for n, top in enumerate(NUMBERS)}
    for n, size in enumerate(CATEGORIES):
        values = pa.array([f"category-{value}" for value in range(size)])
        columns[f"text{n}"] = values.take(random.integers(0, size, rows))
    is_high = columns["number0"] > random.normal(45, 20, rows)
    return pa.table(columns | {"income": np.where(is_high, "high", "low")})


def write(path: str, rows: int) -> None:
    random = np.random.default_rng(0)
    writer = pyarrow.csv.CSVWriter if path.endswith(".csv") else pyarrow.parquet.ParquetWriter
    with writer(path, part(random, 1).schema) as file:
        for first in range(0, rows, PART_ROWS):
            file.write_table(part(random, min(PART_ROWS, rows - first)))


if __name__ == "__main__":
    for path, rows in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        write(path, int(rows))
