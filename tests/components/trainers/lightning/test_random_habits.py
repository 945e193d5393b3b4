"""Seeded mixtures of users' habits give what the stock Trainer gives, and resume exactly."""

import importlib
import random
import shutil
from pathlib import Path

import pytest
import torch
from plain_training import last_weights
from side_by_side import assert_resumes, overrides, train

import pipeline

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:Your `IterableD")
# A project has one habit of each row, or none.
CHOICES = [
    ["global_noise", "own_noise", "reads_module"],
    ["own_sampler", "own_generator", "stream", "sized_stream"],
    ["manual", "counts_steps"],
    *([habit] for habit in ("workers", "subclass", "two_sources", "two_validations", "batch_hook")),
    *([habit] for habit in ("late_layer", "drawing_hooks", "saved_state", "own_loaders")),
]
OPTIONS = [{}, {"num_sanity_val_steps": 0}, {"val_check_interval": 2}, {"max_steps": 23}]
SEEDS = (4, 5, 9, 10, 11, 12)
WATCHING = {"_target_": "pytorch_lightning.callbacks.ModelCheckpoint", "monitor": "val_loss"}


def draw(seed):
    draws = random.Random(seed)
    habits = [draws.choice(row) for row in CHOICES if draws.random() < len(row) / (len(row) + 1)]
    return habits, draws.choice(OPTIONS), draws.randrange(2, 12)


@pytest.fixture
def theirs(project, monkeypatch):
    shutil.copy(Path(__file__).with_name("habits_project.py"), "theirs.py")
    monkeypatch.syspath_prepend(project)
    return importlib.import_module("theirs")


def arguments_for(habits, seed=0, **options):
    classes = ["NetWithLoaders"] * 2 if "own_loaders" in habits else ["Net", "Data"]
    kinds = ["model"] if "own_loaders" in habits else ["model", "data"]
    given = [f"+{kind}.habits=[{','.join(habits)}]" for kind in kinds]
    return [*overrides(*classes, max_epochs=3, **options), *given, f"seed={seed}"]


def test_the_seeds_cover_every_habit_and_option():
    drawn = [draw(seed) for seed in SEEDS]
    assert {h for habits, _, _ in drawn for h in habits} == {h for row in CHOICES for h in row}
    assert all(any(options == wanted for _, options, _ in drawn) for wanted in OPTIONS)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mixture_of_habits_gives_the_stock_trainers_results(theirs, cli, monkeypatch, seed):
    habits, options, saved_at = draw(seed)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # So that what the stock side sets is undone.
    theirs.L.seed_everything(seed)
    module = (theirs.NetWithLoaders if "own_loaders" in habits else theirs.Net)(habits)
    datamodule = None if "own_loaders" in habits else theirs.Data(habits)
    saver = theirs.L.callbacks.ModelCheckpoint("stock", monitor="val_loss")
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = theirs.L.Trainer(max_epochs=3, accelerator="cpu", callbacks=saver, **quiet, **options)
    trainer.fit(module, datamodule=datamodule)
    last = {name: value.clone() for name, value in module.state_dict().items()}
    (scores,) = trainer.test(module, datamodule=datamodule, ckpt_path="best", verbose=False)
    calls = list(theirs.CALLS)

    run = train(arguments_for(habits, seed, callbacks=[WATCHING], **options), saved_at)
    torch.testing.assert_close(last_weights(run.path), last, rtol=0, atol=0)
    assert run.objective == saver.best_model_score
    assert run.metrics["test"]["loss"] == scores["test_loss"]
    # Before these, another instance is read to describe the data.
    in_our_run = theirs.CALLS[len(calls) :]
    assert any(in_our_run[at : at + len(calls)] == calls for at in range(len(in_our_run)))
    torch.testing.assert_close(run.model.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert run.model.shift == module.shift
    assert_resumes(cli, run, saved_at)


def test_a_stored_run_is_scored_on_the_rows_that_its_setup_drew(theirs, cli):
    run = pipeline.train(arguments_for(["late_layer"], seed=3))
    assert f"{run.objective:.4f}" in cli("eval", run.path).out
