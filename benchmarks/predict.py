"""Times `pipeline predict` against a script that only reads the file and runs the bare model.

    python benchmarks/predict.py [--rows 1000000] [--repeats 5] [--format csv]

The table is generated, with the shape of Adult. The bare script reads it with Arrow, encodes it
with NumPy and runs the same weights. It checks nothing and writes nothing.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Linux counts a parent's memory into its child's peak, so the heavy work is all in children.
MAKE_TABLES = """
import sys
import numpy as np, pyarrow as pa, pyarrow.csv, pyarrow.parquet

random = np.random.default_rng(0)
for name, rows in zip(sys.argv[1::2], map(int, sys.argv[2::2])):
    columns = {f"number{n}": random.integers(0, top, rows) for n, top in enumerate(
        (90, 16, 9999, 4000, 99))}
    for n, size in enumerate((9, 16, 7, 15, 6, 5, 2, 42)):
        values = pa.array([f"category-{value}" for value in range(size)])
        columns[f"text{n}"] = values.take(random.integers(0, size, rows))
    columns["label"] = np.where(columns["number0"] > random.normal(45, 20, rows), "high", "low")
    if name.endswith(".csv"):
        pyarrow.csv.write_csv(pa.table(columns), name)
    else:
        pyarrow.parquet.write_table(pa.table(columns), name)
"""

BARE = """
import json, sys
import numpy as np, pyarrow as pa, pyarrow.compute as pc, pyarrow.csv, pyarrow.parquet, torch
from safetensors.torch import load_file
from torch.nn.functional import linear

schema = json.load(open("run/schema.json"))
weights = load_file("run/model.safetensors")
read = pyarrow.csv.read_csv if sys.argv[1].endswith(".csv") else pyarrow.parquet.read_table
table, chances = read(sys.argv[1]), []
for first in range(0, len(table), 16384):
    rows = table[first : first + 16384]
    x, place = np.zeros((len(rows), *schema["input_shape"]), np.float32), 0
    for column in schema["preprocessing"]["columns"]:
        cells = rows[column["name"]]
        if column["kind"] == "number":
            x[:, place] = (cells.to_numpy() - column["mean"]) / column["scale"]
            place += 1
        else:
            codes = pc.index_in(cells, pa.array(column["values"])).to_numpy()
            x[np.arange(len(rows)), place + codes] = 1
            place += len(column["values"])
    for x in torch.from_numpy(x).split(2048):
        for layer in ("hidden0", "hidden1", "head"):
            x = linear(x, weights[f"{layer}.weight"], weights[f"{layer}.bias"])
            x = x.softmax(1) if layer == "head" else x.relu()
        chances.append(x)
print(torch.cat(chances)[:100, 0].tolist())
"""

COMPARE = """
import json, sys
import numpy as np, pandas as pd

read = pd.read_csv if sys.argv[1].endswith(".csv") else pd.read_parquet
np.testing.assert_allclose(read(sys.argv[1]).iloc[:100, 1], json.load(open("bare.txt")), atol=1e-5)
"""


def run(folder: Path, *arguments: object, output: str = "output.txt") -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak megabytes of one whole Python process."""
    start = time.perf_counter()
    with (folder / output).open("w") as file:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=folder, stdout=file)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"A step failed: {arguments}")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--format", choices=("csv", "parquet"), default="csv")
    options = parser.parse_args()
    whole, tenth, out = (f"{name}.{options.format}" for name in ("whole", "tenth", "out"))
    predict = ("-m", "pipeline", "predict", "run")
    sides = {
        "pipeline, a tenth of the rows": (*predict, tenth, "-o", out),
        "pipeline": (*predict, whole, "-o", out),
        "bare": ("-c", BARE, whole),
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sizes = ("train.csv", 10_000, whole, options.rows, tenth, options.rows // 10)
        run(folder, "-c", MAKE_TABLES, *sizes)
        settings = "data=table data.path=train.csv data.target=label model.hidden=[128,128]"
        settings += " trainer.max_epochs=1 exporter=[] tracking.uri=sqlite:///mlflow.db"
        run(folder, "-m", "pipeline", "train", "hydra.run.dir=run", *settings.split())
        rounds = [
            {name: run(folder, *side, output=f"{name}.txt") for name, side in sides.items()}
            for _ in range(options.repeats)
        ]
        run(folder, "-c", COMPARE, out)

    print(f"{options.rows:,} rows of {options.format}, medians of {options.repeats}")
    print(f"{'':<30}{'seconds':>9}{'CPU s':>9}{'peak MB':>9}")
    for name in sides:
        seconds, cpu, peak = map(statistics.median, zip(*(r[name] for r in rounds), strict=True))
        print(f"{name:<30}{seconds:>9.2f}{cpu:>9.2f}{peak:>9.0f}")
    ratio = statistics.median(r["pipeline"][0] / r["bare"][0] for r in rounds)
    print(f"pipeline / bare: {ratio:.2f} (target: at most 1.5)")


if __name__ == "__main__":
    main()
