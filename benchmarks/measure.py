"""Runs whole processes in turn, and reports their time and memory."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

HERE = Path(__file__).parent.absolute()
PIPELINE = ("-m", "pipeline")
SAMPLE_SECONDS = 0.1

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)


def seconds(*arguments: object, folder: Path | None = None, status: int = 0) -> float:
    """Of one Python process, from its start to its end, in a new folder unless one is given."""
    with _started(arguments, folder, status) as process:
        began = time.perf_counter()
        process.wait()
        return time.perf_counter() - began


def megabytes(*arguments: object, folder: Path | None = None) -> float:
    """The peak of the process and all its children together, with shared pages counted once.

    The sampling takes time, so this is never done in a timed run.
    """
    peak = 0
    with _started(arguments, folder, 0) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            time.sleep(SAMPLE_SECONDS)
    return peak / 1e6


@contextlib.contextmanager
def _started(arguments: Sequence[object], folder: Path | None, status: int):
    with tempfile.TemporaryDirectory() as scratch:
        log, command = Path(folder or scratch, "output.txt"), [sys.executable, *map(str, arguments)]
        with log.open("w") as file:
            process = psutil.Popen(command, cwd=log.parent, stdout=file, stderr=subprocess.STDOUT)
            yield process
        if process.wait() != status or "tracking is behind" in log.read_text():
            sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")


def in_turn(sides: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    """Taking turns lets a change in the machine's load meet every side."""
    rounds = [{name: side() for name, side in sides.items()} for _ in range(repeats)]
    return {name: [each[name] for each in rounds] for name in sides}


def show(title: str, figures: Mapping[str, list[float]], unit: str) -> None:
    medians = [f"{name} {statistics.median(values):.4g} {unit}" for name, values in figures.items()]
    print(f"\n{title}: {', '.join(medians)}", flush=True)


def show_ratio(
    figures: Mapping[str, list[float]],
    above: str,
    below: str,
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """The median of each round's own ratio."""
    ratios = [a / b for a, b in zip(figures[above], figures[below], strict=True)]
    ratio = statistics.median(ratios)
    line = f"  {above} / {below} = {ratio:.2f}"
    line += f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    if at_least or at_most:
        is_met = ratio >= at_least if at_least else ratio <= at_most
        target = f"at least {at_least}" if at_least else f"at most {at_most}"
        line += f"; target {target}: {'met' if is_met else 'MISSED'}"
    print(line, flush=True)
