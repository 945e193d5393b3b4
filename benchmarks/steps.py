"""Times a training step, with tracking and checkpoints on, beside bare Lightning and a plain loop.

    python benchmarks/steps.py [--repeats 5] [--accelerator cpu] [--only mlp cnn transformer]

Every side trains the same network with fused AdamW, on batches of the same shape that are
gathered by index from memory on the device. No side validates.

A machine's speed drifts within seconds by more than the sides differ. So each side takes turns of a
few steps with the plain loop, and its time is scaled by the plain loop's in those same seconds.
"""

import argparse
import contextlib
import copy
import functools
import io
import itertools
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from measure import show, show_ratio
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_post_hook

import pipeline
from pipeline.components.trainers.lightning.specs import Lightning
from pipeline.store.tracking import shared_sender

ROWS = 25_600
CORES = torch.get_num_threads()


class Workload(NamedTuple):
    overrides: str
    shape: tuple[int, ...]
    batch_size: int
    steps: int
    turn: int
    baseline: str
    target: float


WORKLOADS = {
    "mlp": Workload("data=arrays", (105,), 128, 2000, 100, "bare Lightning", 1.1),
    "cnn": Workload(
        "data=arrays model=cnn model.channels=[16,32]", (1, 28, 28), 128, 100, 5, "plain", 1.1
    ),
    "transformer": Workload("data=text", (64,), 16, 100, 5, "plain", 1.1),
}


class Batches:
    def __init__(self, workload: Workload, device: str) -> None:
        self.workload = workload
        if "data=text" in workload.overrides:
            self.x, self.y = torch.randint(256, (2, ROWS, *workload.shape), device=device)
        else:
            self.x = torch.randn(ROWS, *workload.shape, device=device)
            self.y = torch.randint(2, (ROWS,), device=device)

    def __len__(self) -> int:
        return ROWS // self.workload.batch_size

    def __iter__(self):
        order = torch.randperm(ROWS, device=self.x.device)
        return ((self.x[rows], self.y[rows]) for rows in order.split(self.workload.batch_size))


class Bare(pl.LightningModule):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).train()

    def training_step(self, batch, _):
        return cross_entropy(self.network(batch[0]).flatten(0, -2), batch[1].flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


def bare_lightning(network: torch.nn.Module, batches: Batches) -> None:
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    device, steps = batches.x.device.type, batches.workload.steps
    trainer = pl.Trainer(
        accelerator=device, devices=1, max_steps=steps, **dict.fromkeys(off, False)
    )
    trainer.fit(Bare(network), batches)


def beside_plain(
    side: Callable[[], object], network: torch.nn.Module, batches: Batches
) -> tuple[float, float]:
    """Returns the milliseconds of a step of `side`, and of a plain loop that takes turns with it.

    The plain loop's turns come from a hook after the side's updates. The first turn is a warm-up.
    """
    module, turn = Bare(network).to(batches.x.device), batches.workload.turn
    optimizer = module.configure_optimizers()
    endless = itertools.chain.from_iterable(itertools.repeat(batches))
    updates, began, ended = itertools.count(1), [], []

    def clock() -> float:
        torch.get_device_module(batches.x.device).synchronize()
        return time.perf_counter()

    def take_turn(stepped: torch.optim.Optimizer, *_: object) -> None:
        if stepped is optimizer or next(updates) % turn:
            return
        began.append(clock())
        for batch in itertools.islice(endless, turn):
            optimizer.zero_grad()
            module.training_step(batch, 0).backward()
            optimizer.step()
        ended.append(clock())

    with register_optimizer_step_post_hook(take_turn):
        side()
    own, plain = np.subtract(began[1:], ended[:-1]), np.subtract(ended[1:], began[1:])
    return 1000 * own.mean() / turn, 1000 * plain.mean() / turn


def train(*overrides: str) -> pipeline.Run:
    with contextlib.redirect_stdout(io.StringIO()):
        return pipeline.train([*overrides, "data.validation=0", "data.test=0", "exporter=[]"])


def compare_on(name: str, repeats: int, accelerator: str) -> None:
    workload = WORKLOADS[name]
    torch.set_num_threads(1 if name == "mlp" else CORES)  # What the product chooses, on every side.
    batches = Batches(workload, Lightning(accelerator=accelerator).device_type())
    overrides = [*workload.overrides.split(), f"data.batch_size={workload.batch_size}"]
    overrides += [f"trainer.accelerator={accelerator}", "~monitor.early_stopping"]
    if "data=arrays" in overrides:
        np.savez("rows.npz", x=batches.x.cpu(), y=batches.y.cpu())
        overrides.append("data.path=rows.npz")
    network = train(*overrides, "trainer.max_steps=20").model
    overrides.append(f"trainer.max_steps={workload.steps}")
    sides = {
        "pipeline": functools.partial(train, *overrides),
        "bare Lightning": functools.partial(bare_lightning, network, batches),
    }
    if accelerator == "gpu":
        for variant in ("trainer.precision=bf16-mixed", "trainer.compile=true"):
            train(*overrides, variant)  # Pays for the compilation.
            sides[variant] = functools.partial(train, *overrides, variant)
    times = {side: [] for side in [*sides, "plain"]}
    for _ in range(repeats):
        pairs = {side: beside_plain(work, network, batches) for side, work in sides.items()}
        times["plain"].append(pairs["pipeline"][1])
        for side, (own, plain) in pairs.items():
            times[side].append(own / plain * times["plain"][-1])
    show(f"A step of the {name}", times, "ms")
    for side in list(times)[1:]:
        target = workload.target if side == workload.baseline else None
        show_ratio(times, "pipeline", side, at_most=target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--accelerator", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
    # One sender to MLflow serves every run, so that no timed step meets its start.
    with tempfile.TemporaryDirectory() as project, contextlib.chdir(project), shared_sender():
        for name in options.only:
            compare_on(name, options.repeats, options.accelerator)
