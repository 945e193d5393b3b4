"""A user's own data has further eval sets, by name or by path."""

import json
from pathlib import Path

import pytest
import torch

import pipeline

OWN_CODE = """
import torch
import pytorch_lightning as pl
from torch.utils.data import DataLoader, TensorDataset

def rows(path):
    x, y = torch.load(path)
    return TensorDataset(x, y)

def by_name():
    return {"train": rows("train.pt"), "march": rows("march.pt")}

class Data(pl.LightningDataModule):
    def __init__(self, file):
        super().__init__()
        self.file = file
    def train_dataloader(self): return DataLoader(rows(self.file), 16)
    def val_dataloader(self): return DataLoader(rows(self.file), 16)
    def test_dataloader(self): return DataLoader(rows(self.file), 16)
    def march_dataloader(self): return DataLoader(rows("march.pt"), 16)
    def on_after_batch_transfer(self, batch, index): return 3 * batch[0], batch[1]

class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)
    def forward(self, x): return self.layer(x)
    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
    def validation_step(self, batch): self.log("val_loss", self.training_step(batch))
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
"""
QUICK = ["data=custom", "trainer.max_epochs=1", "exporter=[]", "hydra.run.dir=run"]
MARCH = "+eval.march.split=march"


@pytest.fixture(autouse=True)
def _files(project):
    Path("own.py").write_text(OWN_CODE)
    for name, count in (("train", 40), ("march", 21), ("april", 13)):
        x = torch.randn(count, 2, generator=torch.Generator().manual_seed(count))
        torch.save((x, (x[:, 0] > 0).long()), f"{name}.pt")


def expected(name, scale=1):
    x, y = torch.load(f"{name}.pt")
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(pipeline.load("run").model(scale * x), y)
    return pytest.approx((len(y), float(loss)), rel=1e-5)


def scored(scores):
    return scores["rows"], scores["loss"]


def last_scores():
    return json.loads(Path("run/evaluations.jsonl").read_text().splitlines()[-1])["metrics"]


def test_a_dict_has_named_sets(cli):
    command = ["train", *QUICK, "data._target_=own.by_name"]
    assert MARCH in cli(*command).err
    assert "no set 'may'" in cli(*command, MARCH, "+eval.may.split=may").err
    assert "no split 'march'" in cli("train", MARCH).err
    assert cli(*command, MARCH).code == 0
    assert scored(pipeline.load("run").metrics["march"]) == expected("march")
    assert "data.path_argument" in cli("eval", "run", "+eval.april.path=april.pt").err


def test_a_dataset_is_given_the_path(cli):
    pipeline.train([*QUICK, "data._target_=own.rows", "+data.path=train.pt"])
    assert cli("eval", "run", "+eval.april.path=april.pt").code == 0
    assert scored(last_scores()["april"]) == expected("april")


def test_a_module_is_scored_on_them_with_the_batch_hooks_once(cli):
    own = [
        "data._target_=own.Data",
        "+data.file=train.pt",
        "model=custom",
        "model._target_=own.Net",
    ]
    april = ["+eval.april.path=april.pt", "data.path_argument=file"]
    run = pipeline.train([*QUICK, *own, MARCH, *april])
    assert cli("eval", "run").code == 0
    for name in ("march", "april"):
        assert scored(run.metrics[name]) == expected(name, scale=3)
        assert scored(last_scores()[name]) == expected(name, scale=3)
        assert run.history[f"{name}/loss"][-1][1] == pytest.approx(run.metrics[name]["loss"])
