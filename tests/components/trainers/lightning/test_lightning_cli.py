"""LightningCLI's files, beside LightningCLI itself."""

import importlib
import os
import sys
from pathlib import Path

import pytest
import torch
from plain_training import last_weights
from pytorch_lightning.cli import LightningCLI

import pipeline

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::jsonargparse")
SOURCE = """
import enum
from collections.abc import Callable
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import OptimizerCallable
from torch.utils.data import DataLoader, TensorDataset


class Size(enum.Enum):
    small = 4
    large = 8


class Net(pl.LightningModule):
    def __init__(
        self,
        bend: torch.nn.Module,
        shape: tuple[int, int] = (6, 2),
        size: Size = Size.small,
        loss: Callable = torch.nn.functional.cross_entropy,
        make: OptimizerCallable = torch.optim.SGD,
        place: Path | None = None,
        **more,
    ):
        super().__init__()
        assert type(shape) is tuple and (place is None or place.name)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(shape[0], size.value),
            bend,
            torch.nn.Dropout(more.get("dropout", 0)),
            torch.nn.Linear(size.value, shape[1]),
        )
        self.loss, self.make = loss, make

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, index):
        return self.loss(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_fit", -self.loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return self.make(self.parameters())


class Base(pl.LightningDataModule):
    def __init__(self, batch_size: int = 5):
        super().__init__()
        self.batch_size = batch_size
        x = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
        self.rows = TensorDataset(x, (x[:, 0] > 0).long())

    def train_dataloader(self):
        return DataLoader(self.rows, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.rows, 40)


class Rows(Base):
    def __init__(self, shuffle: str = "ours too", **kwargs):
        super().__init__(**kwargs)


class Whole(Net):
    def __init__(self, batch_size: int = 4, **kwargs):
        super().__init__(torch.nn.Tanh(), **kwargs)
        self.batch_size, self.rows = batch_size, Base().rows

    def train_dataloader(self):
        return DataLoader(self.rows, self.batch_size, num_workers=1, collate_fn=noisy)


def noisy(rows):
    x, y = torch.utils.data.default_collate(rows)
    return x + torch.randn_like(x), y
"""
FILE = """
seed_everything: 7
model:
  class_path: mine.Net
  init_args:
    bend: {class_path: torch.nn.LeakyReLU, init_args: {negative_slope: 0.2}}
    shape: [6, 2]
    size: large
    loss: torch.nn.functional.cross_entropy
    make: {class_path: torch.optim.Adam, init_args: {lr: 1e-2}}
    place: some/where
  dict_kwargs: {dropout: 0.1}
data:
  class_path: mine.Rows
  init_args: {batch_size: 16, shuffle: theirs}
trainer:
  max_epochs: 3
  accelerator: cpu
  gradient_clip_val: 0.5
  logger: {class_path: CSVLogger, init_args: {save_dir: logs}}
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: val_fit, mode: max}
"""
OPTIMIZER = """
optimizer: {class_path: AdamW, init_args: {lr: 0.05, weight_decay: 0.1, betas: [0.8, 0.9]}}
lr_scheduler: {class_path: StepLR, init_args: {step_size: 1, gamma: 0.5}}
"""
PLATEAU = """
optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.1}}
lr_scheduler: {class_path: ReduceLROnPlateau, init_args: {monitor: val_fit, patience: 0}}
"""
TRAIN = ["train", "--config-dir", ".", "--config-name", "fit", "exporter=[]"]


@pytest.fixture(autouse=True)
def mine(project, monkeypatch):
    Path("mine.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(sys, "argv", ["main.py"])
    return importlib.import_module("mine")


def stock(*arguments):
    before = dict(os.environ)
    try:
        command = ["fit", "--config", "fit.yaml", *arguments]
        return LightningCLI(args=command, save_config_callback=None).model.state_dict()
    finally:
        os.environ.clear()
        os.environ.update(before)


def assert_same(run, weights):
    torch.testing.assert_close(dict(last_weights(run)), dict(weights), rtol=0, atol=0)


@pytest.mark.parametrize("more", ["", OPTIMIZER, PLATEAU], ids=["own", "given", "plateau"])
def test_a_file_trains_to_lightning_clis_weights(cli, more):
    Path("fit.yaml").write_text(FILE + more)
    outcome = cli(*TRAIN, "hydra.run.dir=run")
    assert outcome.code == 0, outcome.err
    assert_same("run", stock())
    result = pipeline.load("run").result
    assert (result.objective_name, result.direction) == ("validation/fit", "max")


def test_a_printed_config_takes_overrides_resumes_and_reruns(cli, capsys):
    Path("fit.yaml").write_text(FILE + OPTIMIZER)
    with pytest.raises(SystemExit):
        stock("--print_config")
    Path("fit.yaml").write_text(capsys.readouterr().out)
    changes = ["seed_everything=1", "data.init_args.batch_size=8", "optimizer.lr=0.02"]
    changes += ["lr_scheduler.init_args.gamma=0.9", "model.bend.init_args.negative_slope=0.5"]
    outcome = cli(*TRAIN, *changes, "trainer.max_epochs=2", "hydra.run.dir=run")
    assert outcome.code == 0, outcome.err
    assert cli("resume", "run", "trainer.max_epochs=3").code == 0
    assert cli("rerun", "run", "hydra.run.dir=again").code == 0
    wanted = stock(*(f"--{text}" for text in changes))
    assert_same("run", wanted)
    assert_same("again", wanted)


def test_a_modules_own_loaders_get_seeded_workers(cli):
    model = "model: {class_path: mine.Whole, init_args: {batch_size: 10}}"
    Path("fit.yaml").write_text(f"seed_everything: 3\n{model}\ntrainer: {{max_epochs: 2}}\n")
    outcome = cli(*TRAIN, "hydra.run.dir=run")
    assert outcome.code == 0, outcome.err
    assert_same("run", stock())


def test_a_file_is_swept(cli):
    Path("fit.yaml").write_text(FILE)
    outcome = cli(*TRAIN, "-m", "model.init_args.size=large,small", "hydra.sweep.dir=s")
    assert outcome.code == 0, outcome.err
    assert_same("s/1", stock("--model.size=small"))


def test_a_class_that_only_the_script_names_is_asked_for(cli):
    Path("fit.yaml").write_text("seed_everything: 1\nmodel: {bend: torch.nn.Tanh}\ndata: {}\n")
    assert "Add data._target_=" in cli(*TRAIN, "model._target_=mine.Net").err
    classes = ["model._target_=mine.Net", "data.class_path=mine.Rows", "objective=train/loss"]
    outcome = cli(*TRAIN, *classes, "trainer.max_epochs=1")
    assert outcome.code == 0, outcome.err
