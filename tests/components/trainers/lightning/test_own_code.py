import importlib
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from faults import plan_fault
from plain_training import assert_same_run, last_weights
from repository import ROOT
from side_by_side import assert_resumes, train

import pipeline

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
AVERAGING = (
    "trainer.callbacks=[{_target_:pytorch_lightning.callbacks.EMAWeightAveraging,decay:0.9}]"
)


@pytest.fixture(autouse=True)
def mine(project, monkeypatch):
    shutil.copy(ROOT / "tests/run/users_project.py", "mine.py")
    monkeypatch.syspath_prepend(project)
    return importlib.import_module("mine")


def own(data=None, model=None):
    chosen = {"data": data, "model": model}
    picks = [(f"{k}=custom", f"{k}._target_=mine.{name}") for k, name in chosen.items() if name]
    return [*(text for pick in picks for text in pick), "exporter=[]", "trainer.max_epochs=4"]


def stock_lightning(mine, name, data="Loaders", **options):
    torch.manual_seed(0)
    module = getattr(mine, name)()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = pl.Trainer(max_epochs=4, accelerator="cpu", **quiet, **options)
    trainer.fit(module, getattr(mine, data)())
    return module, trainer.callback_metrics


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Classifier", {"accumulate_grad_batches": 3, "gradient_clip_val": 0.2}),
        ("Manual", {}),
    ],
)
def test_a_lightning_module_trains_as_it_does_in_lightning(mine, name, options):
    overrides = [f"trainer.{key}={value}" for key, value in options.items()]
    overrides += ["tracking.log_every_n_steps=1", "trainer.accelerator=cpu"]
    run = pipeline.train([*own("Loaders", name), *overrides])
    module, logged = stock_lightning(mine, name, **options)
    torch.testing.assert_close(last_weights(run.path), module.state_dict(), rtol=0, atol=0)
    for ours, theirs in [("validation/loss", "val_loss"), ("val_acc", "val_acc")]:
        assert run.history[ours][-1] == (run.steps, pytest.approx(float(logged[theirs])))
    assert [step for step, _ in run.history["train_loss"]] == list(range(1, run.steps + 1))
    assert run.metrics["test"]["rows"] == 21


def test_a_lightning_module_has_an_objective_of_its_own_and_predicts_as_it_scored(mine):
    options = [*own("Loaders", "Classifier"), "objective=validation/acc"]
    run = pipeline.train(options)
    assert run.objective == max(value for _, value in run.history["val_acc"])
    x, y = mine.rows(21, 2)
    hits = run.predict(x.numpy())["prediction"] == y.numpy()
    assert hits.mean() == pytest.approx(run.metrics["test"]["accuracy"])


@pytest.mark.parametrize(
    ("override", "rate"),
    [
        ("seed=0", 0.3),
        ("optimizer=adamw", 0.001),
        ("optimizer.lr=0.02", 0.02),
        ("experiment=e", 0.001),
    ],
)
def test_its_optimizer_holds_unless_the_user_picks_one(override, rate):
    Path("experiments").mkdir()
    Path("experiments/e.yaml").write_text("defaults: [{override /optimizer: adamw}]")
    options = [*own("Loaders", "Classifier"), "tracking.log_every_n_steps=1", override]
    options += ["trainer.max_steps=1", "trainer.limit_val_batches=0"]
    assert pipeline.train(options).history["train/lr"][0] == (1, rate)


def test_modules_and_datamodules_find_their_trainer(mine):
    run = pipeline.train([*own("Hooked", "Inquisitive"), "trainer.accelerator=cpu"])
    module, logged = stock_lightning(mine, "Inquisitive", "Hooked")
    torch.testing.assert_close(last_weights(run.path), module.state_dict(), rtol=0, atol=0)
    assert run.history["validation/loss"][-1][1] == pytest.approx(float(logged["val_loss"]))
    assert (
        run.metrics["validation"]["epoch"] == dict(run.history["val_epoch"])[run.result.best_step]
    )


def test_without_a_validation_loader_the_last_weights_are_kept():
    result = pipeline.train(own("OnlyTraining")).result
    assert (result.objective_name, result.best_step, result.best_epoch) == ("train/loss", 28, 3)


def test_a_loss_that_would_broadcast_is_refused(cli):
    np.savez("values.npz", x=np.eye(40, 6), y=np.linspace(0, 1, 40))
    Path("flat.py").write_text(
        "import mine\n"
        "class Flat(mine.Classifier):\n"
        "    def training_step(self, batch, _):\n"
        "        return mine.functional.mse_loss(self(batch[0])[:, 0], batch[1])\n"
    )
    outcome = cli(
        "train", *own(model="X"), "model._target_=flat.Flat", "data=arrays", "data.path=values.npz"
    )
    assert (outcome.code, "as [rows, targets]" in outcome.err) == (2, True), outcome


def test_lightnings_early_stopping_waits_for_the_first_evaluation():
    stopping = "{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:validation/loss}"
    options = [f"trainer.callbacks=[{stopping}]", "eval.validation.every_n_steps=20"]
    assert pipeline.train([*own("Loaders"), *options]).steps == 28


def test_a_module_without_targets_or_a_validation_step():
    run = pipeline.train(own("unlabelled", "Autoencoder"))
    assert (run.result.objective_name, run.metrics) == ("train/loss", {})
    losses = [value for _, value in run.history["train_loss"]]
    assert losses[-1] < losses[0]
    assert len(run.history["train_loss"]) == 4


def test_lightning_callbacks_see_each_validation():
    stopping = "{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val_loss,min_delta:9"
    callbacks = f"trainer.callbacks=[{{_target_:mine.CountsValidations}},{stopping},patience:2}}]"
    run = pipeline.train([*own("Loaders", "Classifier"), callbacks])
    seen = [float(line) for line in Path("validations.txt").read_text().split()]
    assert seen == pytest.approx([value for _, value in run.history["validation/loss"]])
    assert len(seen) == 3
    assert run.result.stopped["by"] == "trainer"


def test_averaged_weights_are_scored_and_kept(mine):
    run = pipeline.train([*own("Loaders", "Classifier"), AVERAGING, "trainer.accelerator=cpu"])
    averaging = pl.callbacks.EMAWeightAveraging(decay=0.9)
    module, _ = stock_lightning(mine, "Classifier", callbacks=[averaging])
    assert run.result.best_step == run.steps
    torch.testing.assert_close(run.model.state_dict(), module.state_dict())


@pytest.mark.parametrize(
    ("data", "model", "more"),
    [
        ("Stream", None, ["data.batch_size=16", "trainer.accumulate_grad_batches=2"]),
        ("Loaders", None, ["+data.streamed=true"]),
        ("Loaders", None, [AVERAGING]),
        ("Hooked", "Inquisitive", []),
    ],
)
def test_users_code_resumes_exactly(cli, data, model, more):
    options = [*own(data, model), "trainer.max_epochs=3", "tracking.log_every_n_steps=1", *more]
    saved_at = 5 if data == "Stream" else 10
    assert_resumes(cli, train(options, saved_at), saved_at)


def test_neither_workers_nor_a_crash_change_the_result(cli):
    options = [*own("Noisy"), "data.batch_size=16", "trainer.max_epochs=2", "data.test=0"]
    options += ["+monitor=fault", "checkpoint.every_n_steps=8"]
    plan_fault(9, "raise")
    assert "the planned fault" in cli("train", *options, "data.workers=2", "hydra.run.dir=cut").err
    resumed = cli("resume", "cut")
    assert (resumed.code, "may differ" in resumed.err) == (0, False)
    assert_same_run("cut", pipeline.train(options).path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_reaches_the_loader_workers_too_still_saves(spawn, number):
    plan_fault(3, "wait")
    options = [*own("Noisy"), "data.batch_size=4", "data.workers=2", "+monitor=fault"]
    command = spawn("train", *options, "hydra.run.dir=cut")
    command.wait_until(Path("waiting").exists)
    os.killpg(command.pid, number)
    Path("waiting").unlink()
    assert command.wait() == 128 + number
    assert "saved at step 3" in command.output
    assert "Traceback" not in command.output
