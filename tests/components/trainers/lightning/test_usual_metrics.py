"""The usual metrics of a user's module appear only where they are right, and keep no outputs."""

import gc
import importlib
from pathlib import Path

import pytest
import torch

import pipeline
from pipeline.core.plugin.data import Batch

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")

PROJECT = """
import pytorch_lightning as L
import torch
from torch.nn.functional import cross_entropy, mse_loss, nll_loss
from torch.utils.data import DataLoader, TensorDataset

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
Y = X[:, :1] * 50 + 200
LOSSES = {
    "plain": lambda out, y: mse_loss(out.flatten(), y.flatten().float()),
    "scales_targets": lambda out, y: mse_loss(out, (y.view_as(out) - 200) / 50),
    "scales_in_place": lambda out, y: mse_loss(out, y.div_(50)),
    "unscales_outputs": lambda out, y: mse_loss(out * 50 + 200, y),
    "labels": lambda out, y: nll_loss(out.log_softmax(1), y),
    "swaps_labels": lambda out, y: cross_entropy(out, 1 - y),
}


class Data(L.LightningDataModule):
    def __init__(self, habit):
        super().__init__()
        self.rows = TensorDataset(X, (X[:, 0] > 0).long() if "labels" in habit else Y)

    def train_dataloader(self):
        return DataLoader(self.rows, 8)

    val_dataloader = train_dataloader


class OnlyTrains(L.LightningModule):
    def __init__(self, habit):
        super().__init__()
        self.layer, self.habit = torch.nn.Linear(3, 2 if "labels" in habit else 1), habit

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch, batch_idx):
        return LOSSES[self.habit](self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Validates(OnlyTrains):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))
"""


@pytest.fixture
def habits(project, monkeypatch):
    Path("targeted.py").write_text(PROJECT)
    monkeypatch.syspath_prepend(project)
    return importlib.import_module("targeted")


def train(model, habit):
    options = [f"model._target_=targeted.{model}", "data._target_=targeted.Data"]
    options += [f"+model.habit={habit}", f"+data.habit={habit}", "trainer.max_epochs=1"]
    return pipeline.train(["model=custom", "data=custom", *options, "exporter=[]"])


@pytest.mark.parametrize("model", ["Validates", "OnlyTrains"])
def test_targets_that_are_used_as_they_are_get_the_usual_metrics(habits, model):
    run = train(model, "plain")
    with torch.no_grad():
        rmse = (run.model(habits.X) - habits.Y).square().mean().sqrt()
    assert run.metrics["validation"]["rmse"] == pytest.approx(float(rmse), rel=1e-4)


@pytest.mark.parametrize(
    "habit", ["scales_targets", "scales_in_place", "unscales_outputs", "swaps_labels"]
)
def test_a_step_that_changes_its_targets_gets_only_its_own_scores(habits, habit):
    assert set(train("Validates", habit).metrics["validation"]) == {"rows", "loss"}


def test_a_module_that_only_trains_on_rescaled_targets_is_not_scored(habits):
    assert train("OnlyTrains", "scales_targets").metrics == {}


def test_a_pass_keeps_no_outputs(habits, monkeypatch):
    held = []

    def count(module):
        batches = [item for item in gc.get_objects() if type(item) is Batch]
        held.append(sum(getattr(batch.inputs, "shape", ()) == (8, 2) for batch in batches))

    monkeypatch.setattr(habits.Validates, "on_validation_epoch_end", count)
    assert "accuracy" in train("Validates", "labels").metrics["validation"]
    assert set(held) == {0}
