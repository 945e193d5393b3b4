"""Times `pipeline predict` against a script that only reads the file and runs the bare model.

python benchmarks/predict.py [--rows 1000000] [--repeats 5]
"""

import argparse
import csv
import functools
import itertools
import json
import tempfile
from pathlib import Path

from measure import HERE, PIPELINE, in_turn, megabytes, seconds, show, show_ratio

TRAIN = "train hydra.run.dir=run data=table data.path=train.csv data.target=income exporter=[]"


def compare(repeats: int, rows: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        timed = functools.partial(seconds, folder=folder)
        timed(HERE / "generate.py", "train.csv", 10_000, "all.csv", rows, "tenth.csv", rows // 10)
        timed(*PIPELINE, *TRAIN.split(), "trainer.max_epochs=1")
        tenth, whole = (
            (*PIPELINE, "predict", "run", name, "-o", "out.csv")
            for name in ("tenth.csv", "all.csv")
        )
        sides = {
            "pipeline": lambda: timed(*whole),
            "bare": lambda: timed(HERE / "baselines/bare_predict.py", "all.csv"),
        }
        times = in_turn(sides, repeats)
        with (folder / "out.csv").open() as file:
            ours = [float(row[1]) for row in itertools.islice(csv.reader(file), 1, 101)]
        bare = json.loads((folder / "output.txt").read_text())
        assert max(abs(a - b) for a, b in zip(ours, bare, strict=True)) < 1e-5
        peaks = {"a tenth": [megabytes(*tenth, folder=folder)]}
        peaks["all"] = [megabytes(*whole, folder=folder)]
    show(f"Predicting {rows:,} rows", times, "s")
    show_ratio(times, "pipeline", "bare", at_most=1.5)
    show("Its peak memory, by rows", peaks, "MB")
    show_ratio(peaks, "all", "a tenth")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    compare(**vars(parser.parse_args()))
