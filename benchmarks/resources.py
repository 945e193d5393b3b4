"""What a run takes of the disk, the memory and a busy machine.

python benchmarks/resources.py [disk] [memory] [threads] [oversize]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import PIPELINE, in_turn, seconds, show, show_ratio

TRAIN = (*PIPELINE, "train")
WIDTH = 11_200
"""Two hidden layers of this width hold 505 MB."""
PLAIN = """
import sys, torch
from sklearn.datasets import load_digits
from torch import nn

torch.set_num_threads(1)
x, y = (torch.tensor(values) for values in load_digits(return_X_y=True))
width, steps = map(int, sys.argv[2:])
model = nn.Sequential(
    nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
)
options = {"lr": 1e-4, "fused": True}  # Unfused, AdamW takes two more copies of a layer.
options |= {"momentum": 0.9} if sys.argv[1] == "SGD" else {}
optimizer = getattr(torch.optim, sys.argv[1])(model.parameters(), **options)
for inputs, targets in list(zip(x.float().split(16), y.split(16)))[:steps]:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), targets).backward()
    optimizer.step()
"""


def disk() -> None:
    """Every default but the width, with MLflow's store: 11 copies, and some small files."""
    with tempfile.TemporaryDirectory() as project:
        seconds(*TRAIN, "model.hidden=[2000,2000]", folder=Path(project))
        files = [file.stat() for file in Path(project, "runs").rglob("*") if file.is_file()]
        weights = next(Path(project).glob("runs/2*/model.safetensors")).stat().st_size
    sizes = {"run": [sum(file.st_size for file in files) / 1e6]}
    sizes["weights"] = [weights / 1e6]
    show("Disk", sizes, "MB")
    show_ratio(sizes, "run", "weights", at_most=11.1)


def peak_megabytes(*arguments: object) -> float:
    """The kernel's own high-water mark of one process, which no sampling can miss."""
    with tempfile.TemporaryDirectory() as project:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=project, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss * 1024 / 1e6


def memory() -> None:
    """Two steps, each with an evaluation and a checkpoint. The sender's process is left out."""
    weights = 4 * WIDTH * (WIDTH + 76) / 1e6
    run = [f"model.hidden=[{WIDTH},{WIDTH}]", "trainer.max_steps=2", "optimizer.lr=1e-4"]
    run += ["eval.validation.every_n_steps=1", "checkpoint.every_n_steps=1", "data.batch_size=16"]
    run += ["data.validation=0.02", "data.test=0.02", "trainer.threads=1"]
    for optimizer in ("SGD", "AdamW"):
        ours = (*TRAIN, *run, f"optimizer={optimizer.lower()}")
        peaks = {"plain": [peak_megabytes("-c", PLAIN, optimizer, WIDTH, 2)]}
        peaks["target"] = [peaks["plain"][0] + 2 * weights]
        peaks["no exports"] = [peak_megabytes(*ours, "exporter=[]")]
        if optimizer == "SGD":  # By then the optimizer is gone, so one will do.
            peaks["exports"] = [peak_megabytes(*ours)]
        show(f"Peak memory with {weights:.0f} MB of weights and {optimizer}", peaks, "MB")
        for side in list(peaks)[2:]:
            show_ratio(peaks, side, "target", at_most=1)


def threads() -> None:
    """Training time by the run's own record, while a busy loop runs on every core."""

    def training_seconds(*overrides: str) -> float:
        with tempfile.TemporaryDirectory() as project:
            seconds(*TRAIN, *overrides, "exporter=[]", "hydra.run.dir=run", folder=Path(project))
            return json.loads(Path(project, "run/result.json").read_text())["training_seconds"]

    loops = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"])
        for _ in os.sched_getaffinity(0)
    ]
    try:
        for model in (["model=cnn"], ["model.hidden=[512,512]"]):
            run = [*model, "trainer.max_steps=120"]
            sides = {
                "default threads": lambda run=run: training_seconds(*run),
                "one thread": lambda run=run: training_seconds(*run, "trainer.threads=1"),
            }
            times = in_turn(sides, repeats=1)
            show(f"Under load, {model[0]}", times, "s")
            show_ratio(times, "default threads", "one thread", at_most=2)
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def oversize() -> None:
    with tempfile.TemporaryDirectory() as project:
        took = seconds(*TRAIN, "model.hidden=[1000000,1000000]", folder=Path(project), status=2)
        print(f"\nExit 2 after {took:.1f} s: {Path(project, 'output.txt').read_text().strip()}")


if __name__ == "__main__":
    os.environ.pop("OMP_NUM_THREADS", None)
    cases = {case.__name__: case for case in (disk, memory, threads, oversize)}
    for name in sys.argv[1:] or cases:
        cases[name]()
