"""A raised limit stretches a schedule, or is refused. It never trains at a rate of zero."""

import importlib
from pathlib import Path

import pytest
import torch

import pipeline

SOURCE = """
import pytorch_lightning as pl
import torch
from torch.optim import lr_scheduler as s

RATES = []
SCHEDULES = {
    "linear": lambda o, n: s.LinearLR(o, 1.0, 0.0, total_iters=n),
    "cosine": lambda o, n: s.CosineAnnealingLR(o, n),
    "cycle": lambda o, n: s.OneCycleLR(o, 0.1, total_steps=n),
    "function": lambda o, n: s.LambdaLR(o, lambda i: 1 - i / n),
    "sequence": lambda o, n: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=1), s.CosineAnnealingLR(o, n - 1)], [1]
    ),
    "chain": lambda o, n: s.ChainedScheduler([s.ExponentialLR(o, 0.9), s.PolynomialLR(o, n)]),
}


class Net(pl.LightningModule):
    def __init__(self, schedule, interval="step", length=None):
        super().__init__()
        self.layer = torch.nn.Linear(64, 10)
        self.schedule, self.interval, self.length = schedule, interval, length

    def training_step(self, batch, index):
        RATES.append(self.optimizers().param_groups[0]["lr"])
        return torch.nn.functional.cross_entropy(self.layer(batch[0].flatten(1)), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        by_step = self.interval == "step"
        length = self.trainer.estimated_stepping_batches if by_step else self.trainer.max_epochs
        scheduler = SCHEDULES[self.schedule](optimizer, self.length or length)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]
"""
OWN = ["model=custom", "model._target_=mine.Net", "trainer.limit_train_batches=2", "exporter=[]"]


@pytest.fixture
def mine(project, monkeypatch):
    Path("mine.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(project)
    return importlib.import_module("mine")


def plain_rates(build, length):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    scheduler, rates = build(optimizer, length), []
    for _ in range(length):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("schedule", "interval"),
    [
        *((name, "step") for name in ("linear", "cycle", "sequence", "chain")),
        *((name, "epoch") for name in ("cosine", "function")),
    ],
)
def test_a_modules_schedule_goes_on_as_the_longer_one(mine, schedule, interval):
    options = [f"+model.schedule={schedule}", f"+model.interval={interval}"]
    run = pipeline.train([*OWN, *options, "trainer.max_epochs=2"])
    pipeline.resume(run, ["trainer.max_epochs=4"])
    if interval == "step":
        wanted = plain_rates(mine.SCHEDULES[schedule], 8)
    else:
        wanted = [rate for rate in plain_rates(mine.SCHEDULES[schedule], 4) for _ in range(2)]
    assert mine.RATES[4:] == wanted[4:]


CUSTOM = ["scheduler=custom", "model=linear", "exporter=[]"]
DECAY = ["scheduler._target_=torch.optim.lr_scheduler.PolynomialLR", "+scheduler.total_iters=4"]


@pytest.mark.parametrize(
    "options",
    [
        [*OWN, "+model.schedule=linear", "+model.length=4"],
        [*OWN, "+model.schedule=cycle", "+model.length=4"],
        [*CUSTOM, *DECAY],
        [*CUSTOM, *DECAY, "trainer=stacked"],
    ],
)
def test_a_schedule_of_fixed_length_is_refused_and_the_run_stays_as_it_was(mine, options):
    run = pipeline.train([*options, "trainer.max_steps=4"])
    with pytest.raises(pipeline.UserError, match=r"The schedule .* model\.init_from="):
        pipeline.resume(run, ["trainer.max_steps=8"])
    assert (run.status, run.steps) == ("finished", 4)


def test_an_extended_run_ends_where_its_schedule_does(project):
    run = pipeline.train([*CUSTOM, *DECAY, "trainer=stacked", "trainer.max_steps=2"])
    result = pipeline.resume(run, ["trainer.max_steps=50"]).result
    assert (result.steps, "rate of zero" in result.stopped["reason"]) == (6, True)
