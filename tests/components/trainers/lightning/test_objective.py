"""What a project declares decides the objective, its direction and whether a run stops early."""

import csv
import io
import json
from pathlib import Path

import pytest
import yaml

import pipeline

SOURCE = """
import pytorch_lightning as pl
import torch
import torchmetrics


class Rising(torchmetrics.MeanMetric):
    higher_is_better = True


class Falling(torchmetrics.MeanMetric):
    higher_is_better = False


class Net(pl.LightningModule):
    def __init__(self, watches=None, mode="min", returns=False):
        super().__init__()
        self.layer = torch.nn.Linear(64, 10)
        self.watches, self.mode, self.returns = watches, mode, returns
        self.first, self.second = Rising(), Falling()

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self.layer(batch[0].flatten(1)), batch[1])

    def validation_step(self, batch, index):
        value = torch.tensor([2.0, 1.0, 3.0][min(self.current_epoch, 2)])
        self.first(value)
        self.log("val_up", self.first)
        self.log("val/down", self.second(value))
        self.log("val_brier_score", value)
        if self.returns:
            return value
        self.log("val_loss", 10 + value)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def configure_callbacks(self):
        if self.watches:
            return pl.callbacks.ModelCheckpoint(monitor=self.watches, mode=self.mode)
"""
SHORT = ["trainer.limit_train_batches=1", "trainer.limit_val_batches=1", "exporter=[]"]
OWN = ["model=custom", "model._target_=mine.Net", "trainer.max_epochs=3", *SHORT]
WATCHING = (
    "trainer.callbacks=[{_target_:pytorch_lightning.callbacks.ModelCheckpoint,"
    "monitor:val_brier_score,mode:max}]"
)


@pytest.fixture(autouse=True)
def mine(project):
    Path("mine.py").write_text(SOURCE)


@pytest.mark.parametrize(
    ("options", "name", "value"),
    [
        ([WATCHING], "brier_score", 3),
        ([WATCHING, "+model.watches=val_brier_score"], "brier_score", 1),
        ([WATCHING, "direction=min"], "brier_score", 1),
        ([WATCHING, "objective=validation/loss"], "loss", 11),
        (["objective=validation/up"], "up", 3),
        (["objective=validation/down"], "down", 1),
    ],
)
def test_the_declared_objective_picks_the_epoch(options, name, value):
    result = pipeline.train([*OWN, *options]).result
    assert (result.objective_name, result.objective) == (f"validation/{name}", value)


def test_an_undeclared_direction_is_asked_for_before_a_run_exists():
    with pytest.raises(pipeline.UserError, match="direction=max or direction=min"):
        pipeline.train([*OWN, "objective=validation/brier_score", "hydra.run.dir=run"])
    assert not Path("run").exists()


def test_a_returned_metric_is_not_minimised_as_the_loss():
    result = pipeline.train([*OWN, "+model.returns=true"]).result
    assert ("loss" in result.metrics["validation"], result.best_step) == (False, 3)


def as_released(run):
    """Takes out of a run's config what earlier releases did not write."""
    file = Path(run, "config.yaml")
    stored = yaml.safe_load(file.read_text())
    del stored["_origin_"]["has_first_defaults"]
    file.write_text(yaml.safe_dump(stored | {"direction": None}))


def test_a_stored_run_keeps_its_direction():
    run = pipeline.train([*OWN, "objective=validation/brier_score", "direction=max"])
    as_released(run)
    assert pipeline.resume(run, ["trainer.max_epochs=4"]).result.direction == "max"


def test_a_sweep_that_follows_a_checkpoint_can_be_extended(cli):
    for seeds in ("0", "0,1"):
        assert cli("train", "-m", *OWN, WATCHING, f"seed={seeds}", "hydra.sweep.dir=s").code == 0
    summary = json.loads(Path("s/sweep.json").read_text())
    assert (summary["objective"], summary["direction"]) == (3, "max")


STILL = ["optimizer.lr=0", "trainer=stacked", "model=linear", "exporter=[]"]
STILL += ["trainer.max_steps=14", "eval.validation.every_n_steps=1"]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ([*OWN, "trainer.max_epochs=14"], 14),
        ([*OWN, "trainer.max_epochs=14", "monitor=[early_stopping]"], 12),
        ([*STILL, "scheduler=cosine", "+monitor=phase"], 14),
        ([*STILL, "scheduler=cosine", "monitor.early_stopping.patience=10"], 11),
        ([*STILL, "scheduler=step", "scheduler.step_size=5"], 11),
    ],
)
def test_the_default_early_stopping_leaves_a_planned_run_alone(options, steps):
    assert pipeline.train(options).steps == steps


def test_a_stored_sweep_stops_its_new_trials_as_it_stopped_the_old(cli):
    sweep = ["train", "-m", *STILL, "scheduler=cosine", "hydra.sweep.dir=s"]
    assert cli(*sweep, "seed=0").code == 0
    as_released("s/0")
    assert cli(*sweep, "seed=0,1").code == 0
    assert pipeline.load("s/1").steps == 11


def test_a_ranking_shows_which_trials_stopped_early(cli):
    shown = cli("train", "-m", *STILL, "scheduler=constant,cosine", "hydra.sweep.dir=s").out
    for text in (shown, Path("s/report.html").read_text()):
        assert ("stopped early" in text, text.count("at step 11")) == (True, 1)
    table = pipeline.Sweep("s").table.sort_values("trial")
    assert table.stopped_early.fillna("").tolist() == ["early_stopping", ""]
    rows = csv.DictReader(io.StringIO(cli("runs", "--in", "s", "--csv").out))
    assert sorted(row["stopped_early"] for row in rows) == ["", "early_stopping"]
