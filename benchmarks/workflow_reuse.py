"""Times the example workflow from nothing, and again with nothing changed.

python benchmarks/workflow_reuse.py [--repeats 5]
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

from measure import HERE, PIPELINE, in_turn, seconds, show, show_ratio

TARGET_SECONDS = 2
COMMAND = (*PIPELINE, "workflow", "churn")


def measure(project: Path, repeats: int) -> None:
    first = seconds(*COMMAND, folder=project)
    sides = {
        "unchanged": lambda: seconds(*COMMAND, folder=project),
        "printing a config": lambda: seconds(*PIPELINE, "train", "--cfg", "job", folder=project),
    }
    figures = in_turn(sides, repeats) | {"from nothing": [first] * repeats}
    show("The example workflow", figures, "s")
    show_ratio(figures, "from nothing", "unchanged")
    show_ratio(figures, "unchanged", "printing a config")

    seconds("-X", "importtime", *COMMAND, folder=project)
    output = (project / "output.txt").read_text()
    assert output.count(": reused") == 5, output[-3000:]
    has_torch = any(line.rpartition("|")[2].strip() == "torch" for line in output.splitlines())
    is_met = statistics.median(figures["unchanged"]) < TARGET_SECONDS and not has_torch
    print(f"  torch is {'' if has_torch else 'not '}imported")
    print(f"  target under {TARGET_SECONDS} s, without torch: {'met' if is_met else 'MISSED'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    with tempfile.TemporaryDirectory() as scratch:
        ignored = shutil.ignore_patterns("runs")
        copy = shutil.copytree(
            HERE.parent / "examples/churn", Path(scratch, "churn"), ignore=ignored
        )
        measure(copy, parser.parse_args().repeats)
