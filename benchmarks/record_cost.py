"""What the record of a run's code, outputs and written files adds to a sweep's time.

    python benchmarks/record_cost.py [--repeats 3] [--trials 32]

Two whole sweeps differ by more than the cost, so a clock runs inside the record's own functions,
in every process of one sweep. The trials run one at a time, so that these times add up. Each
trains a model from a project of ten files, beside three plugins, with the default data and length.
"""

import argparse
import functools
import multiprocessing
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

from measure import seconds, show, show_ratio

HELPERS, PLUGINS = 9, 3
NET = """\
import torch
{imports}

class Net(torch.nn.Sequential):
    def __init__(self, in_features, outputs):
        layers = torch.nn.Linear(in_features, 128), torch.nn.ReLU(), torch.nn.Linear(128, outputs)
        super().__init__(torch.nn.Flatten(), *layers)
"""
PLUGIN = """\
from pipeline import MonitorSpec, hookimpl

class Idle(MonitorSpec):
    def build(self, context): ...

@hookimpl
def pipeline_components():
    return {{"idle{number}": Idle}}
"""
FILLER = "".join(f"def step_{n}(x):\n    return x * {n} + 1\n\n\n" for n in range(60))
COST_FILE = "record_seconds.txt"


def write_project(folder: Path) -> None:
    (folder / "plugins").mkdir()
    for number in range(PLUGINS):
        (folder / f"plugins/idle{number}.py").write_text(PLUGIN.format(number=number))
    for number in range(HELPERS):
        (folder / f"helper{number}.py").write_text(FILLER)
    imports = "".join(f"import helper{number}\n" for number in range(HELPERS))
    (folder / "net.py").write_text(NET.format(imports=imports))


def clocked_command(arguments: list[str]) -> int:
    """Runs `pipeline`, and writes down the seconds that it and its forks spent on the record."""
    from pipeline.core.machine import tune_process

    tune_process()
    spent, events = multiprocessing.RawValue("d"), multiprocessing.RawValue("q")
    running = []

    def clock(owner: object, *names: str) -> None:
        for name in names:
            setattr(owner, name, clocked(getattr(owner, name)))

    def clocked(function: Callable) -> Callable:
        @functools.wraps(function)
        def call(*args, **kwargs):
            running.append(time.perf_counter())
            try:
                return function(*args, **kwargs)
            finally:
                began = running.pop()
                if not running:
                    spent.value += time.perf_counter() - began

        return call

    # Each module is clocked before those that import its functions.
    from pipeline.core.plugin import imports
    from pipeline.store import code, inventory

    clock(imports._Loader, "_compile")
    clock(imports, "_pinned_spec", "_is_library")
    clock(code, "snapshot", "keep_code", "update_code", "changed_files", "pin_code_of")
    methods = vars(inventory.Inventory).items()
    clock(inventory.Inventory, *(n for n, m in methods if callable(m) and not n.startswith("__")))
    # The hook sees every audit event. Most cost one call, which is too short to clock singly.
    hook = inventory._on_audit_event
    call_seconds = timeit.timeit(lambda: hook("idle", ()), number=100_000) / 100_000
    clocked_hook = clocked(hook)

    def count_event(event: str, details: tuple) -> None:
        events.value += 1
        if event in inventory._WRITE_EVENTS:
            clocked_hook(event, details)

    inventory._on_audit_event = count_event
    from pipeline.run.saved import sample_outputs as outputs

    clock(outputs, "keep_outputs", "require_same_outputs")
    from pipeline.sweep import comparability as edits

    clock(edits, "check_code", "check_frame", "label_code")
    from pipeline.cli import main

    status = main(arguments)
    Path(COST_FILE).write_text(str(spent.value + events.value * call_seconds))
    return status


def measure(trainer: str, trials: int) -> tuple[float, float]:
    """Returns the sweep's seconds, and those of them that went to the record."""
    sweep = ["train", "-m", f"trainer={trainer}", "model=custom", "model._target_=net.Net"]
    sweep += [f"seed=range({trials})", "exporter=[]", "hydra.launcher.n_jobs=1"]
    with tempfile.TemporaryDirectory() as scratch:
        write_project(Path(scratch))
        whole = seconds(Path(__file__).absolute(), "--clocked", *sweep, folder=Path(scratch))
        return whole, float(Path(scratch, COST_FILE).read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--trainers", nargs="+", default=["lightning", "stacked"])
    options = parser.parse_args()
    for trainer in options.trainers:
        rounds = [measure(trainer, options.trials) for _ in range(options.repeats)]
        figures = {
            "with the record": [whole for whole, _ in rounds],
            "without": [whole - record for whole, record in rounds],
        }
        show(f"{options.trials} trials of trainer={trainer}", figures, "s")
        show_ratio(figures, "with the record", "without", at_most=1.03)
        each = statistics.median(record for _, record in rounds) / options.trials
        print(f"  the record takes {1000 * each:.1f} ms for each trial")


if __name__ == "__main__":
    sys.exit(clocked_command(sys.argv[2:]) if sys.argv[1:2] == ["--clocked"] else main())
