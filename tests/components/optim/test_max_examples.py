"""`trainer.max_examples` ends a run, and spans its schedule, whatever the batches are."""

import itertools
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import pipeline
from pipeline.components.data.custom.loaders import LoaderSplit
from pipeline.components.trainers.budget import EpochSize, epoch_size, last_step_by_examples
from pipeline.core.plugin.data import Plan

RUN = ["optimizer=sgd", "optimizer.lr=0.1", "trainer.max_steps=null", "trainer.max_examples=100"]
OWN = """
import pytorch_lightning as pl, torch

class Own(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def train_dataloader(self):
        time_first = lambda rows: torch.stack(rows, 1)
        return torch.utils.data.DataLoader(torch.ones(41, 2, 3), 16, collate_fn=time_first)

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        total = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]
"""


def falling(steps):
    return pytest.approx([0.1 * (1 - step / steps) for step in range(steps)])


# An epoch has 41 rows, so 100 examples are two epochs and 18 rows.
@pytest.mark.parametrize(
    ("more", "steps"),
    [
        ("data.batch_size=16", 3 + 3 + 2),
        ("data.batch_size=8 trainer.accumulate_grad_batches=2", 3 + 3 + 2),
        ("data.batch_size=9 trainer=stacked", 5 + 5 + 2),
        ("data.batch_size=10 trainer.limit_train_batches=3", 10),
    ],
)
def test_the_run_and_its_schedule_end_with_the_examples(lab, more, steps):
    lab.crash_and_resume(*RUN, "scheduler=linear", *more.split())
    assert lab.history("train/lr") == falling(steps)
    assert '"by": "max_examples"' in (lab.path / "result.json").read_text()


def test_a_resume_raises_the_budget_and_refuses_one_that_is_spent(lab):
    whole = lab.train(*RUN)
    lab.train(*RUN, "trainer.max_examples=50")
    outcome = lab.cli("resume", lab.path, "trainer.max_examples=57")
    assert outcome.code == 2
    assert "trainer.max_examples=57 is reached already" in outcome.err
    resumed = lab.resume("trainer.max_examples=${math:2*50}")
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_modules_own_schedule_spans_the_rows_of_its_loader(project):
    Path("own.py").write_text(OWN)
    own = ["model=custom", "model._target_=own.Own", "data=custom", "data._target_=own.Own"]
    quiet = ["exporter=[]", "tracking.log_every_n_steps=1"]
    run = pipeline.train([*own, *quiet, "trainer.max_examples=100"])
    assert [rate for _, rate in run.history["train/lr"]] == falling(8)


def test_the_planned_last_step_is_the_one_that_counting_finds():
    draw = random.Random(0)
    for _ in range(300):
        rows, size, window, ranks = (draw.randint(1, most) for most in (60, 9, 3, 3))
        data, drops = range(rows + size * ranks), draw.random() < 0.5
        split = LoaderSplit(DataLoader(data, size, drop_last=drops))
        plan, pads = Plan(1, world_size=ranks), draw.random() < 0.5
        if pads:
            part = DataLoader(
                data, size, sampler=DistributedSampler(data, ranks, 0), drop_last=drops
            )
            batches = torch.tensor([len(batch) * ranks for batch in part])
        else:
            batches = torch.tensor([rows for _, rows, _ in split.raw_batches(plan)])
        updates = [int(group.sum()) for group in batches.split(window)]
        seen = [0, *itertools.accumulate(updates * 4)]
        budget = draw.randint(1, seen[-1])
        last = next(step for step, count in enumerate(seen) if count >= budget)
        done = draw.randrange(last)
        place = SimpleNamespace(
            steps=done, examples=seen[done], position=done % len(updates) * window, resumed=None
        )
        epoch = EpochSize(*epoch_size(split, plan, pads)[:2], window)
        assert last_step_by_examples(SimpleNamespace(max_examples=budget), epoch, place) == last
