"""Times a training step, with tracking and checkpoints on, beside bare Lightning and a plain loop.

    python benchmarks/steps.py [--repeats 5] [--accelerator cpu] [--only mlp cnn transformer]

Every side trains the same network with fused AdamW, on batches of the same shape that are
gathered by index from memory on the device. No side validates.
"""

import argparse
import contextlib
import copy
import functools
import io
import logging
import tempfile
import time
import warnings
from typing import NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from measure import in_turn, show, show_ratio
from torch.nn.functional import cross_entropy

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
    baseline: str
    target: float


WORKLOADS = {
    "mlp": Workload("data=arrays", (105,), 128, 4000, "bare Lightning", 1.1),
    "cnn": Workload(
        "data=arrays model=cnn model.channels=[16,32]", (1, 28, 28), 128, 200, "plain", 1.05
    ),
    "transformer": Workload("data=text", (64,), 16, 200, "plain", 1.05),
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

    def on_train_start(self) -> None:
        self.began = time.perf_counter()

    def on_train_end(self) -> None:
        next(self.parameters()).sum().item()  # Waits for the device.
        self.seconds = time.perf_counter() - self.began


def bare_lightning(network: torch.nn.Module, batches: Batches) -> float:
    module, steps = Bare(network), batches.workload.steps
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    device = batches.x.device.type
    trainer = pl.Trainer(
        accelerator=device, devices=1, max_steps=steps, **dict.fromkeys(off, False)
    )
    trainer.fit(module, batches)
    return 1000 * module.seconds / steps


def plain(network: torch.nn.Module, batches: Batches) -> float:
    module, steps = Bare(network).to(batches.x.device), batches.workload.steps
    optimizer = module.configure_optimizers()
    module.on_train_start()
    for _ in range(steps // len(batches) or 1):
        for _, batch in zip(range(steps), batches, strict=False):
            optimizer.zero_grad()
            module.training_step(batch, 0).backward()
            optimizer.step()
    module.on_train_end()
    return 1000 * module.seconds / steps


def train(*overrides: str) -> pipeline.Run:
    with contextlib.redirect_stdout(io.StringIO()):
        return pipeline.train([*overrides, "data.validation=0", "data.test=0", "exporter=[]"])


def ours(*overrides: str) -> float:
    result = train(*overrides).result
    return 1000 * result.training_seconds / result.steps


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
        "pipeline": functools.partial(ours, *overrides),
        "bare Lightning": functools.partial(bare_lightning, network, batches),
        "plain": functools.partial(plain, network, batches),
    }
    if accelerator == "gpu":
        for variant in ("trainer.precision=bf16-mixed", "trainer.compile=true"):
            train(*overrides, variant)  # Pays for the compilation.
            sides[variant] = functools.partial(ours, *overrides, variant)
    times = in_turn(sides, repeats)
    show(f"A step of the {name}", times, "ms")
    for side in list(sides)[1:]:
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
