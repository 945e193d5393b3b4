import hashlib
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from faults import plan_fault
from mlflow import MlflowClient
from plain_training import assert_same_run, last_weights, save_rows

import pipeline
from pipeline.components.models.build import build_model, load_data
from pipeline.run import fork as forking
from pipeline.store.checkpoints import checkpoint_steps, discard_checkpoint
from pipeline.store.folder import RunFolder
from pipeline.store.result import Diverged

# 81 training rows make 11 batches of 8, the last with a single row.
SMALL = ["data.batch_size=8", "model.hidden=[8]", "tracking.log_every_n_steps=3", "baseline=none"]
NOISY = ["model.dropout=0.2", "optimizer.lr=0.05", "eval.validation.every_n_steps=2"]
TRAINERS = ["trainer=lightning", pytest.param("trainer=stacked", marks=pytest.mark.slow)]
pytestmark = pytest.mark.usefixtures("project")


def train(*overrides, name="parent"):
    return pipeline.train([*save_rows(), *SMALL, *overrides, f"hydra.run.dir={name}"])


def fork(run, at, *overrides, name="fork", **options):
    return pipeline.fork(run, at, [*overrides, f"hydra.run.dir={name}"], **options)


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in files}


class PlainLoop:
    """Trains the run's first weights on its rows in order, with nothing of ours in the loop."""

    def __init__(self, run):
        config = RunFolder(run.path).read_config()
        data = load_data(config)
        self.x, self.y = data.splits["train"].inputs, data.splits["train"].targets
        torch.manual_seed(config.seed)
        self.model, self.row = build_model(config, data.schema), 0

    def train(self, optimizer, steps, size=8, rates=None):
        for step in range(steps):
            rows = slice(self.row, min((self.row // size + 1) * size, len(self.x)))
            self.row = rows.stop % len(self.x)
            for group in optimizer.param_groups if rates else ():
                group["lr"] = rates[step]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.model(self.x[rows]), self.y[rows]).backward()
            optimizer.step()

    def assert_equals(self, run):
        torch.testing.assert_close(last_weights(run.path), self.model.state_dict())


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_fork_of_any_step_ends_as_its_parent_did(trainer, capsys):
    stops = ["monitor=[early_stopping,phase]", "monitor.early_stopping.patience=5"]
    plateau = ["scheduler=plateau", "scheduler.patience=1", "scheduler.warmup_steps=3"]
    parent = train(trainer, *NOISY, *stops, *plateau, "checkpoint.keep_steps=[4,11]")
    last, before = parent.steps, contents("parent")
    assert parent.result.stopped["by"] == "early_stopping"
    assert checkpoint_steps(RunFolder("parent")) == [4, 11, last]
    for step, replayed in {0: "", 2: "1 to 3", 11: "", last - 3: "12 to", last: ""}.items():
        capsys.readouterr()
        assert_same_run(fork(parent, step, name=f"at{step}").path, "parent")
        shown = capsys.readouterr().out
        assert f"Replaying steps {replayed}" in shown if replayed else "Replaying" not in shown
    assert contents("parent") == before

    RunFolder("parent").discard_checkpoints()
    assert_same_run(fork(parent, last).path, f"at{last}")


@pytest.mark.parametrize("trainer", ["trainer=lightning", "trainer=stacked"])
def test_changed_settings_train_as_a_plain_loop_does(trainer):
    parent = train(trainer, "data.shuffle=false", "trainer.max_steps=7", "optimizer.lr=0.01")

    def at_step_7():
        loop = PlainLoop(parent)
        adamw = torch.optim.AdamW(loop.model.parameters(), 0.01, weight_decay=0.01)
        loop.train(adamw, 7)
        return loop, adamw

    loop, adamw = at_step_7()
    adamw.param_groups[0].update(lr=0.03, betas=(0.5, 0.9), weight_decay=0.4)
    loop.train(adamw, 6)
    settings = ["optimizer.lr=0.03", "optimizer.betas=[0.5,0.9]", "optimizer.weight_decay=0.4"]
    loop.assert_equals(fork(parent, 7, "trainer.max_steps=13", *settings, name="settings"))

    loop, adamw = at_step_7()
    vectors = [param for param in loop.model.parameters() if param.ndim == 1]
    adamw.param_groups[0]["params"] = [p for p in loop.model.parameters() if p.ndim > 1]
    adamw.add_param_group({"params": vectors, "lr": 0.1})
    loop.train(adamw, 6)
    groups = "optimizer.groups=[{role:vector,lr:0.1}]"
    loop.assert_equals(fork(parent, 7, "trainer.max_steps=13", groups, name="groups"))

    # A group with its own betas has its own optimizer, which a later fork joins to the rest again.
    loop, adamw = at_step_7()
    vectors = [param for param in loop.model.parameters() if param.ndim == 1]
    adamw.param_groups[0]["params"] = [p for p in loop.model.parameters() if p.ndim > 1]
    adamw.add_param_group({"params": vectors, "betas": (0.5, 0.9)})
    loop.train(adamw, 3)
    groups = "optimizer.groups=[{role:vector,betas:[0.5,0.9]}]"
    split = fork(parent, 7, "trainer.max_steps=10", groups, name="split")
    loop.assert_equals(split)
    adamw.param_groups[1]["betas"] = (0.9, 0.999)
    loop.train(adamw, 3)
    loop.assert_equals(
        fork(split, 10, "trainer.max_steps=13", "optimizer.groups=[]", name="joined")
    )

    # A stack cannot batch this scheduler, so the state moves into a torch optimizer.
    loop, adamw = at_step_7()
    loop.train(adamw, 6, rates=[0.01 * 0.9**step for step in range(7, 13)])
    decay = ["scheduler._target_=torch.optim.lr_scheduler.ExponentialLR", "+scheduler.gamma=0.9"]
    loop.assert_equals(
        fork(parent, 7, "trainer.max_steps=13", "scheduler=custom", *decay, name="x")
    )

    loop, _ = at_step_7()
    loop.train(torch.optim.Adam(loop.model.parameters(), 0.02), 6)
    fresh = fork(parent, 7, "trainer.max_steps=10", "optimizer=adam", "optimizer.lr=0.02")
    loop.assert_equals(pipeline.resume(fresh, ["trainer.max_steps=13"]))

    # 56 rows are done. Rows 56 to 59 make a short batch, two more end the epoch, and 5 the next.
    loop, adamw = at_step_7()
    loop.train(adamw, 8, size=20, rates=[0.01 * (1 - step / 15) for step in range(7, 15)])
    larger = ["data.batch_size=20", "trainer.max_steps=null", "trainer.max_epochs=2"]
    run = fork(parent, 7, *larger, "scheduler=linear", name="larger")
    assert run.steps == 15
    loop.assert_equals(run)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_new_rate_is_scheduled_and_a_dropped_schedule_leaves_no_trace(trainer):
    every_step = ["tracking.log_every_n_steps=1", "trainer.max_steps=8", "optimizer.lr=0.1"]
    parent = train(trainer, *every_step, "scheduler=linear", "checkpoint.keep_steps=[4]")

    def rates(*overrides, name, of=parent):
        return [rate for _, rate in fork(of, 4, *overrides, name=name).history["train/lr"]]

    first = [0.1 * (1 - step / 8) for step in range(4)]
    assert rates("scheduler=constant", name="held") == pytest.approx([*first, *[0.1] * 4])
    later = [0.2 * (1 - step / 10) for step in range(4, 10)]
    assert rates("optimizer.lr=0.2", "trainer.max_steps=10", name="longer") == pytest.approx(
        first + later
    )
    never_better = ["scheduler.threshold=0.99", "scheduler.patience=1"]
    options = [*every_step, "eval.validation.every_n_steps=1", "checkpoint.keep_steps=[4]"]
    cut = train(trainer, *options, "scheduler=plateau", *never_better, name="cut")
    assert rates("optimizer.lr=0.4", "scheduler.factor=0.1", name="cuts", of=cut) == pytest.approx(
        [0.1, 0.1, 0.1, 0.05, 0.2, 0.02, 0.02, 0.002]
    )


def test_a_fork_into_a_decay_that_is_under_way_warns(cli):
    wsd = ["scheduler=wsd", "scheduler.decay_fraction=0.5", "trainer.max_steps=8"]
    train("trainer=stacked", *wsd, "tracking.run_name=trunk", "checkpoint.keep_steps=[4,5]")

    def shown(at, steps):
        place = f"hydra.run.dir=at{at}to{steps}"
        outcome = cli("fork", "parent", "--at", at, f"trainer.max_steps={steps}", place)
        assert outcome.code == 0
        return outcome.out + outcome.err

    assert "For a whole decay, fork at step 3 " in shown(4, 6)
    assert "the rate jumps at step 5. To avoid that, fork at step 4." in shown(5, 12)
    assert "fork at step" not in shown(4, 12) + shown(5, 8)
    assert RunFolder("at5to8").read_result().fork.changes == []


def test_each_parameter_keeps_its_state_in_a_class_that_is_given_no_names():
    rmsprop = ["optimizer=custom", "optimizer._target_=torch.optim.RMSprop", "modifier=[lookahead]"]
    parent = train("trainer=stacked", *rmsprop, "trainer.max_steps=8", "checkpoint.keep_steps=[4]")
    regrouped = fork(parent, 4, "optimizer.groups=[{role:vector,lr_scale:1.0}]")
    torch.testing.assert_close(last_weights(regrouped.path), last_weights(parent.path))


def test_the_best_weights_are_those_up_to_the_step(capsys):
    options = ["trainer=stacked", "optimizer.lr=0.01", "eval.validation.every_n_steps=2"]
    parent = train(*options, "trainer.max_steps=20")
    assert parent.result.best_step > 6
    spoilt = fork(parent, 6, "optimizer=sgd", "optimizer.lr=30", "trainer.max_steps=8")
    short = train(*options, "trainer.max_steps=6", name="short")
    assert (spoilt.result.best_step, spoilt.metrics) == (short.result.best_step, short.metrics)
    assert capsys.readouterr().out.count("these are the parent's weights and scores") == 1


def test_a_diverged_run_is_forked_from_before_it_diverged():
    with pytest.raises(Diverged):
        train("trainer=stacked", "optimizer=sgd", "optimizer.lr=1e9", "data.shuffle=false")
    assert fork("parent", 0, "optimizer.lr=0.01", "trainer.max_steps=3").status == "finished"
    assert fork("parent", 1, "optimizer.lr=0", "trainer.max_steps=3", name="held").steps == 3


def test_a_fork_keeps_its_own_history(cli):
    parent = train("trainer=stacked", *NOISY, "scheduler=cosine", "trainer.max_steps=8")
    pipeline.resume(parent, ["trainer.max_steps=14"])
    first = fork(parent, 11, "optimizer.lr=0.2", "data.batch_size=5", "trainer.max_steps=20")
    removed = cli("remove", "parent", "--yes")
    assert "fork is a fork of parent" in removed.out
    assert pipeline.load("fork").predict(np.zeros((1, 6), np.float32)) is not None

    assert cli("rerun", "fork", "hydra.run.dir=again").code == 0
    assert_same_run("again", "fork")
    assert pipeline.load("again").result.fork == first.result.fork
    assert cli("remove", "fork", "--checkpoints", "--yes").code == 0
    for step in (5, 16):
        assert_same_run(fork(first, step, name=f"at{step}").path, "again")
    RunFolder("fork").update(status="interrupted")
    assert "pipeline rerun fork" in cli("resume", "fork").err


def test_what_cannot_apply_is_refused_before_anything_is_written(cli):
    train("trainer=stacked", "trainer.max_steps=6", "checkpoint.keep_steps=[3]")

    def refusal(*words, at=3):
        outcome = cli("fork", "parent", *words, "--at", at, "hydra.run.dir=fork")
        assert outcome.code == 2
        assert not Path("fork").exists()
        return outcome.err

    for change in ("seed=1", "model.dropout=0.5", "data.split_seed=1", "objective=train/loss"):
        assert f"cannot change {change.partition('=')[0]} (from" in refusal(change)
    assert "trainer.name" in refusal("trainer=lightning")
    assert "freezes" in refusal("optimizer.groups=[{role:head,freeze:true}]")
    assert "max_steps=2 is reached already" in refusal("trainer.max_steps=2")
    assert "max_steps=6 is reached already" in refusal("optimizer.lr=1", at=6)
    assert "from 0 to 6" in refusal(at=7)

    journal = Path("parent/metrics.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    lines[1] = lines[1].replace('"train/loss": ', '"train/loss": 1')
    journal.write_text("".join(lines))
    assert "differs from parent: at step 6 its train/loss" in refusal(at=4)
    shutil.copy("rows.npz", "moved.npz")
    save_rows(seed=1)
    assert "data has changed" in refusal()
    assert fork("parent", 2, "data.path=moved.npz").steps == 6


@pytest.mark.parametrize("moment", ["nearest_checkpoint", "build"])
def test_the_parent_may_drop_the_checkpoint_once_it_is_found(monkeypatch, moment):
    parent = train("trainer=stacked", *NOISY, "trainer.max_steps=6", "checkpoint.keep_steps=[3]")
    usual = getattr(forking, moment)

    def and_drop(*arguments):
        found = usual(*arguments)
        discard_checkpoint(RunFolder("parent"), 3)
        return found

    monkeypatch.setattr(forking, moment, and_drop)
    assert_same_run(fork(parent, 3).path, "parent")


MODULE = """
import lightning.pytorch as pl, torch
from torch.utils.data import DataLoader, TensorDataset

class Rows(pl.LightningDataModule):
    def __init__(self, batch_size=8):
        super().__init__()
        x = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
        self.rows, self.size = TensorDataset(x, (x[:, 0] > 0).long(), torch.arange(48)), batch_size
    def train_dataloader(self):
        return DataLoader(self.rows, self.size, shuffle=True)
    def val_dataloader(self):
        return DataLoader(self.rows, self.size)

class Net(pl.LightningModule):
    seen = []
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 2))
    def forward(self, x):
        return self.net(x)
    def training_step(self, batch, _):
        Net.seen.append(batch[2].tolist())
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
    def validation_step(self, batch, _):
        self.log("val_loss", torch.nn.functional.cross_entropy(self(batch[0]), batch[1]))
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
"""
OWN = ["model=custom", "model._target_=mine.Net", "data=custom", "data._target_=mine.Rows"]


@pytest.mark.tracked
def test_a_fork_that_the_trainer_refuses_leaves_nothing(cli):
    Path("mine.py").write_text(MODULE)
    pipeline.train([*OWN, "trainer.max_steps=2", "exporter=[]", "hydra.run.dir=parent"])
    for step in (0, 2):
        changes = ["scheduler=wsd", "trainer.max_steps=4", "tracking.experiment=refused forks"]
        outcome = cli("fork", "parent", "--at", step, *changes, "hydra.run.dir=fork")
        assert (outcome.code, "has a schedule of its own" in outcome.err) == (2, True)
        assert not Path("fork").exists()
    client = MlflowClient()
    assert not client.search_runs([client.get_experiment_by_name("refused forks").experiment_id])


@pytest.mark.slow
def test_a_users_module_on_its_own_loaders(cli):
    Path("mine.py").write_text(MODULE)
    saver = "{_target_:lightning.pytorch.callbacks.ModelCheckpoint,dirpath:shared,monitor:val_loss}"
    options = ["trainer.max_epochs=3", "exporter=[]", "data.batch_size=8", SMALL[2]]
    options += [f"trainer.callbacks=[{saver}]", "checkpoint.keep_steps=[8]"]
    parent = pipeline.train([*OWN, *options, "hydra.run.dir=parent"])
    import mine

    order = [row for batch in mine.Net.seen for row in batch]
    saved = contents("shared")
    assert_same_run(fork(parent, 10).path, "parent")
    assert_same_run(fork(parent, 8, name="kept").path, "parent")
    assert saved.items() <= contents("shared").items()

    mine.Net.seen.clear()
    fork(parent, 8, "data.batch_size=16", "optimizer=sgd", name="larger")
    assert mine.Net.seen[:2] == [order[64:80], order[80:96]]
    assert [len(batch) for batch in mine.Net.seen] == [16] * 5
    with pytest.raises(pipeline.UserError, match="16 rows into an epoch"):
        fork(parent, 8, "data.batch_size=12", name="uneven")
    with pytest.raises(pipeline.UserError, match="builds its own optimizer"):
        fork(parent, 8, "optimizer.lr=0.1", name="uneven")

    Path("mine.py").write_text(MODULE.replace("0.1", "0.3"))
    del sys.modules["mine"]
    command = ["fork", "parent", "--at=10", "hydra.run.dir=edited"]
    assert "mine.py changed since" in cli(*command).err
    assert cli(*command, "--stored-code").code == 0
    assert_same_run("edited", "parent")
    assert "The replay differs" in cli(*command[:3], "--changed-code").err


@pytest.mark.slow
def test_a_killed_fork_resumes_and_mlflow_shows_its_lineage(cli, spawn):
    plan_fault("never", "raise")
    parent = train("trainer=stacked", *NOISY, "trainer.max_steps=9", "monitor=[fault]")
    whole = fork(parent, 5, "optimizer.lr=0.1", name="whole")
    plan_fault(8, "SIGKILL")
    command = ["fork", "--at", "5", "parent", "optimizer.lr=0.1", "hydra.run.dir=cut"]
    assert spawn(*command).wait() == -signal.SIGKILL
    assert cli("resume", "cut").code == 0
    assert_same_run("cut", "whole")

    client = MlflowClient()
    tracked = client.get_run(whole.run_id).data
    assert tracked.params["optimizer.lr"] == "0.1"
    lineage = {key: tracked.tags[f"fork.{key}"] for key in ("parent", "parent_run_id", "step")}
    assert lineage == {"parent": "parent", "parent_run_id": parent.run_id, "step": "5"}
    assert [m.step for m in client.get_metric_history(whole.run_id, "train/loss")] == [3, 6, 9]
    assert "step 5 of parent" in cli("diff", "parent", "whole").out


def test_a_sweep_of_forks_replays_once(cli):
    parent = train("trainer=stacked", *NOISY, "trainer.max_steps=9")
    command = ["fork", "parent", "--at", "4", "hydra.sweep.dir=sweep", "-m"]
    assert "cannot change seed" in cli(*command, "seed=0,1").err
    assert not Path("sweep").exists()
    outcome = cli(*command, "optimizer.lr=0.05,0.2")
    assert outcome.code == 0
    assert "pipeline fork parent --at 4 optimizer.lr=" in outcome.out
    assert not list(Path("sweep").glob(".*.partial"))
    assert not any("Replaying" in log.read_text() for log in Path("sweep").glob("*/output.log"))
    assert_same_run("sweep/0", "parent")
    assert_same_run("sweep/1", fork(parent, 4, "optimizer.lr=0.2").path)
    assert_same_run(fork("sweep/1", 7, name="of-trial").path, "fork")

    spoilt = cli("resume", "sweep", "optimizer.lr=0.05,0.2,30")
    assert (spoilt.code, pipeline.load("sweep/2").result.fork.step) == (0, 4)
    assert re.search(r"their scores are the parent's: (\d, )*2\.", spoilt.err)
    assert "holds a sweep from step 4" in cli(*command, "optimizer.lr=1,2", "--at=5").err
