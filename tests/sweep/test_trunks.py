"""Trials that differ only in their budget train their common steps once, and equal lone runs."""

import os
import random
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from plain_training import assert_same_run, save_rows

import pipeline
from pipeline.components.optim.scheduler_specs import StepDecay, WarmupStableDecay
from pipeline.core.config.compose import Composer
from pipeline.core.plugin.optimizer import SchedulerContext
from pipeline.store.checkpoints import checkpoint_steps
from pipeline.store.folder import RunFolder
from pipeline.sweep.trunks import obstacle

PLUGIN = """
import os, signal
from pathlib import Path
from pipeline import Monitor, MonitorSpec, hookimpl
from pipeline.components.optim.specs import SGD
from pipeline.components.trainers.stacked.specs import Stacked
from pipeline.components.optim.scheduler_specs import Constant

class Counting(Monitor):
    def on_step(self, report):
        with open("steps", "a") as file:
            file.write(".")
        if Path(f"kill-at-{report.step}").exists():
            Path(f"kill-at-{report.step}").unlink()
            os.kill(os.getpid(), signal.SIGKILL)

class Count(MonitorSpec):
    ignores_budget = True

    def build(self, context):
        return Counting()

class Heir(Count):
    pass

class Rule(SGD):
    def update(self, param, grad, state, lr, step):
        return param - lr * grad.sign(), state

class Built(SGD):
    def build(self, params): ...

class Later(SGD):
    def after_update(self, optimizer, context): ...

class Loop(Stacked):
    @classmethod
    def in_place_of(cls, config):
        return False

class Bent(Constant):
    pass

@hookimpl
def pipeline_components():
    return {spec.__name__.lower(): spec for spec in (Count, Heir, Rule, Built, Later, Loop, Bent)}
"""
OWN = """
import pytorch_lightning as pl, torch

class Own(pl.LightningModule):
    ignores_budget = True

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(6, 3))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)

class Net(torch.nn.Linear):
    ignores_budget = True

    def __init__(self):
        super().__init__(6, 3)

class Descent(torch.optim.Optimizer):
    ignores_budget = True

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        closure()
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                state["mean"] = 0.5 * state.get("mean", 0) + param.grad
                param.data -= group["lr"] * state["mean"]

CALLS = [0]

def loss(outputs, targets): ...

class Fading(Descent):
    def step(self, closure):
        CALLS[0] += 1
        self.param_groups[0]["lr"] = 0.1 / CALLS[0]
        super().step(closure)
"""
# 81 training rows make 6 batches, the last of one row.
COMMON = "data.batch_size=16 tracking.log_every_n_steps=3 trainer.threads=1 +monitor=count"
NET = "model.hidden=[8] model.dropout=0.2 optimizer.lr=0.05"
WSD = f"{NET} scheduler=wsd scheduler.warmup_steps=3"


class Lab:
    def __init__(self, cli):
        self.cli, self.data = cli, save_rows()

    def steps_of(self, *argv, code=0):
        Path("steps").write_text("")
        outcome = self.cli(*argv)
        assert outcome.code == code, outcome.out + outcome.err
        self.out = outcome.out
        return len(Path("steps").read_text())

    def sweep(self, settings, code=0):
        words = [*self.data, *COMMON.split(), *settings.split()]
        return self.steps_of("train", "-m", "hydra.sweep.dir=sweep", *words, code=code)

    def result(self, trial):
        return RunFolder(f"sweep/{trial}").read_result()

    def assert_as_alone(self, trial):
        alone = pipeline.train([*self.result(trial).overrides, f"hydra.run.dir=alone/{trial}"])
        assert_same_run(f"sweep/{trial}", alone.path)
        assert self.result(trial).optimizer_groups == alone.result.optimizer_groups
        return alone

    def checkpoints(self, count):
        return [checkpoint_steps(RunFolder(f"sweep/{trial}")) for trial in range(count)]


@pytest.fixture
def lab(sweep, cli):
    Path("plugins/count.py").write_text(PLUGIN)
    Path("own.py").write_text(OWN)
    return Lab(cli)


@pytest.mark.tracked
def test_four_budgets_cost_a_trunk_and_their_decays_and_the_sweep_can_be_extended(lab):
    """These are a tenth of the manual's budgets, which cost 940 steps."""
    settings = f"{WSD} trainer=stacked eval.validation.every_n_steps=9 tracking.log_every_n_steps=7"
    assert lab.sweep(f"{settings} trainer.max_steps=80,10,40,20") == 94
    assert lab.checkpoints(4) == [[64, 80], [10], [40], [20]]
    assert lab.result(0).trunk == {"trial": "2", "step": 32}
    assert lab.steps_of("resume", "sweep", "trainer.max_steps=80,10,40,20,85,5") == 21 + 5
    assert lab.checkpoints(6) == [[80], [10], [40], [20], [68, 85], [5]]
    for key, points in lab.assert_as_alone(4).history.items():
        logged = MlflowClient().get_metric_history(lab.result(4).run_id, key)
        assert sorted((metric.step, metric.value) for metric in logged) == points


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        (f"{WSD} trainer=lightning trainer.max_epochs=2,3 +monitor=[phase,summaries]", 12 + 8),
        (f"{NET} trainer.accumulate_grad_batches=2 trainer.max_examples=100,200", 8),
        (f"{WSD} trainer=stacked seed=0,1 trainer.max_steps=10,20 optimizer=muon", 2 * 22),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (f"{NET} trainer.val_check_interval=4 trainer.max_steps=10,20", 20 + 1),
                ("model=custom model._target_=own.Own trainer.max_epochs=2,3", 18 + 1),
                (f"{WSD} trainer.max_steps=10,20 hydra/launcher=basic", 22),
                (f"{NET} scheduler=plateau scheduler.patience=0 trainer.max_steps=20,40", 40),
                (
                    f"{NET} trainer=lightning optimizer=muon +modifier=lookahead "
                    "model.batch_norm=true objective=train/loss trainer.max_steps=9,14 "
                    "+monitor=sharpness monitor.sharpness.every_n_steps=4",
                    14,
                ),
            ]
        ),
        pytest.param(
            f"{WSD} trainer.max_steps=10,20 trainer.devices=2", 22, marks=pytest.mark.service
        ),
        *(
            pytest.param(
                f"{WSD} trainer=stacked seed=0,1 trainer.max_steps=10,20 hydra/launcher={name}",
                2 * 22,
                marks=pytest.mark.service,
            )
            for name in ("joblib", "submitit_local", "ray")
        ),
    ],
    ids=lambda value: str(value).split()[-1],
)
def test_a_longer_trial_goes_on_from_a_shorter_one(lab, settings, steps):
    assert lab.sweep(settings) == steps
    assert lab.result(1).trunk["trial"] == "0"
    lab.assert_as_alone(1)


@pytest.mark.slow
def test_a_comparison_shares_the_steps_of_its_budgets(lab):
    settings = f"{COMMON} model.hidden=[8] scheduler=wsd trainer.max_steps=5,10"
    tuned = "adamw sgd -o compared --trials 2 --seeds 2 adamw.lr=0.01,0.03 sgd.lr=0.03,0.1"
    steps = lab.steps_of("compare", *tuned.split(), *lab.data, *settings.split())
    results = [RunFolder(file.parent).read_result() for file in Path().glob("*/*/*/result.json")]
    longer = [result for result in results if result.steps == 10]
    assert sum(result.trunk is not None for result in longer) >= 4
    assert steps == sum(result.steps - (4 if result.trunk else 0) for result in results)


USERS = "model=custom model._target_=own.Net optimizer=custom optimizer._target_=own.Descent"


def test_declared_code_shares_steps_and_passes_a_trunk_on(lab):
    assert lab.sweep(f"{USERS} scheduler=wsd trainer.max_steps=5,10,20") == 5 + 6 + 12, lab.out
    lab.assert_as_alone(2)


def test_an_optimizer_with_state_in_a_global_trains_each_budget_in_full(lab):
    fading = "optimizer=custom optimizer._target_=own.Fading"
    assert lab.sweep(f"{NET} {fading} trainer.max_steps=2,4") == 2 + 4
    assert "share no steps, since `ignores_budget = True` is not set on own.Fading." in lab.out
    assert (lab.checkpoints(2), lab.result(1).trunk) == ([[2], [4]], None)


def test_budgets_that_end_with_one_update_both_finish(lab):
    lab.sweep(f"{NET} trainer.max_examples=20,21")
    lab.assert_as_alone(1)


def test_an_early_stop_in_the_trunk_ends_every_longer_trial(lab):
    stopping = "monitor.early_stopping.patience=1 monitor.early_stopping.min_delta=9"
    assert lab.sweep(f"{WSD} {stopping} trainer.max_steps=10,20,40") == 10 + 4
    assert [lab.result(trial).steps for trial in range(3)] == [10, 12, 12]
    lab.assert_as_alone(2)


def test_a_trial_that_dies_in_the_trunk_holds_up_no_other(lab):
    Path("kill-at-7").touch()
    settings = f"{WSD} checkpoint.every_n_steps=5 trainer.max_steps=10,20"
    assert lab.sweep(settings, code=1) == 7 + 15
    assert lab.steps_of("resume", "sweep") == 5
    lab.assert_as_alone(1)


@pytest.mark.slow
def test_a_trial_trains_alone_after_one_that_differs_or_is_damaged(lab):
    settings = f"{WSD} trainer=stacked"
    lab.sweep(f"{settings} trainer.max_steps=5,10")
    os.truncate("sweep/1/checkpoints/step-000000008.ckpt", 999)
    assert lab.sweep(f"{settings} trainer.max_steps=20") == 20
    lab.steps_of("resume", "sweep/2", "trainer.max_steps=25")
    assert lab.sweep(f"{settings} trainer.max_steps=30") == 30


def test_a_key_that_follows_the_budget_shares_nothing(lab):
    cadence = "eval.validation.every_n_steps=${math:${trainer.max_steps}//5}"
    assert lab.sweep(f"{WSD} trainer=stacked {cadence} trainer.max_steps=10,20") == 30
    assert lab.checkpoints(2) == [[10], [20]]


CUSTOM = "model=custom model._target_="
OBSTACLES = {
    "+monitor=count +modifier=lookahead model.loss=torch.nn.CrossEntropyLoss": None,
    "optimizer=custom optimizer._target_=torch.optim.RMSprop scheduler=plateau": None,
    "optimizer=rule": None,
    "optimizer=built": "Built (optimizer=built)",
    "optimizer=later +monitor=heir": "Later (optimizer=later) and Heir (monitor=heir)",
    "trainer=loop": "trainer=loop",
    "optimizer.groups=[{role:hidden,optimizer:muon},{role:head,optimizer:own.Descent}]": None,
    "optimizer.groups=[{role:hidden,optimizer:{name:built}}]": "optimizer=built",
    "optimizer.groups=[{role:hidden,optimizer:{_target_:own.Fading}}]": "own.Fading",
    f"{CUSTOM}own.Own +model.part._target_=own.Fading": None,
    f"{CUSTOM}run.users_project.Classifier": "Classifier",
    f"{CUSTOM}torch.nn.Sequential +model._args_=[{{_target_:own.Fading}}]": "own.Fading",
    "data=custom data._target_=missing.rows": "missing.rows",
    "model.loss=own.loss": "own.loss",
    "+monitor=tensorboard": "monitor=tensorboard",
    "scheduler=bent": "scheduler=bent",
    "scheduler=step": "scheduler=step",
    "scheduler=cosine": "scheduler=cosine",
    "trainer.callbacks=[{_target_:pytorch_lightning.callbacks.Timer}]": "trainer.callbacks",
}


def test_only_what_is_built_in_pure_or_declared_shares(lab):
    composer = Composer()
    for settings, named in OBSTACLES.items():
        found = obstacle(composer.config(settings.split()))
        assert named in str(found) if named else found is None, settings


def test_the_declared_steps_have_the_same_rates_in_every_longer_run():
    def rates(spec, total):
        optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
        schedule = spec.build(SchedulerContext(optimizer, total))
        return [schedule.factor(updates) for updates in range(total)]

    draw = random.Random(0)
    for _ in range(300):
        warmup, total = draw.randrange(12), draw.randint(1, 40)
        wsd = WarmupStableDecay(warmup_steps=warmup, decay_fraction=draw.randint(0, 20) / 20)
        for spec in (wsd, StepDecay(warmup_steps=warmup, step_size=draw.choice([None, 4]))):
            shared = spec.shared_steps(total)
            assert rates(spec, total)[:shared] == rates(spec, total + draw.randrange(30))[:shared]
