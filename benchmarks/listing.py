"""Times `pipeline runs` on 1,000 runs, beside a script that only reads their YAML.

The runs are copies of one real run, each with its own seed, learning rate and scores.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

TARGET_SECONDS = 2.0
PLAIN = (
    "import glob, yaml\n"
    "for file in glob.glob('runs/*/config.yaml'): yaml.load(open(file, 'rb'), yaml.CSafeLoader)"
)


def make_runs(project: Path, count: int) -> None:
    train = ["train", "trainer.max_steps=5", "exporter=[]", "hydra.run.dir=first"]
    subprocess.run([sys.executable, "-m", "pipeline", *train], cwd=project, check=True)
    first, draw = project / "first", random.Random(0)
    config = yaml.safe_load((first / "config.yaml").read_bytes())
    result = json.loads((first / "result.json").read_bytes())
    for number in range(count):
        folder = project / "runs" / f"{number:04}"
        folder.mkdir(parents=True)
        config["seed"], config["optimizer"]["lr"] = number, 10 ** draw.uniform(-4, -1)
        config["model"]["dropout"] = draw.choice([0.0, 0.1, 0.2])
        result |= {"objective": draw.random(), "started_at": time.time() - 60 * number}
        (folder / "config.yaml").write_text(yaml.dump(config, None, yaml.CSafeDumper))
        (folder / "result.json").write_text(json.dumps(result, indent=2))
        shutil.copy(first / "tracking.json", folder)


def seconds(project: Path, *arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=project, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    runs = ("-m", "pipeline", "runs")
    commands = {
        "reading only the YAML": ("-c", PLAIN),
        "pipeline runs": runs,
        "filtered and sorted": (*runs, "optimizer.lr<0.01", "--sort=objective"),
        "--csv": (*runs, "--csv"),
    }
    with tempfile.TemporaryDirectory() as home:
        make_runs(Path(home), arguments.runs)
        times = {
            name: statistics.median(seconds(Path(home), *argv) for _ in range(arguments.repeats))
            for name, argv in commands.items()
        }
    print(f"\n{arguments.runs:,} runs; the target is {TARGET_SECONDS} s for 1,000")
    for name, taken in times.items():
        print(f"{name:<24}{taken:6.2f} s{taken / times['reading only the YAML']:7.2f} x")


if __name__ == "__main__":
    main()
