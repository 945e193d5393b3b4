"""Each modifier against its formula, and modifiers in every trainer."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from plain_training import assert_same_run, last_weights, save_rows
from torch import nn

import pipeline
from pipeline.components.optim.build import build_update
from pipeline.components.optim.modify import build_modifiers
from pipeline.core.config.compose import Composer
from pipeline.core.errors import UserError
from pipeline.store.folder import RunFolder

LR, DECAY, STEPS = 0.05, 0.3, 12
ALL = ["+modifier=[graft,cautious,lookahead]", "modifier.graft.optimizer=sgd"]


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    x, y = torch.randn(STEPS, 5, 4).double(), torch.randn(STEPS, 5, 2).double()
    return model, lambda step: nn.functional.mse_loss(model(x[step]), y[step])


def modified_update(model, *overrides):
    config = Composer().config([f"optimizer.lr={LR}", *overrides])
    update = build_update(config.optimizer, model)
    update.modifiers = build_modifiers(config, update.optimizer)
    return update


def trained(*overrides):
    model, loss = problem()
    update = modified_update(model, *overrides)
    for step in range(STEPS):
        update.step(lambda step=step: loss(step))
    return list(model.parameters())


def by_formula(rule):
    """`rule` gives a parameter's new value from its value, gradient, state and the step's count."""
    model, loss = problem()
    states = {param: {} for param in model.parameters()}
    for step in range(STEPS):
        grads = torch.autograd.grad(loss(step), list(states))
        for (param, state), grad in zip(states.items(), grads, strict=True):
            param.data = rule(param.data, grad, state, step + 1)
    return list(states)


def adam(grad, state, count):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * grad
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * grad**2
    size = (state["v"] / (1 - 0.999**count)).sqrt() + 1e-8
    return -LR * state["m"] / (1 - 0.9**count) / size


def momentum(grad, state):
    state["velocity"] = 0.9 * state.get("velocity", 0) + grad
    return -LR * state["velocity"]


def cautious(step, grad):
    kept = (step * grad < 0).double()
    return step * kept / max(kept.mean(), 0.001)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "optimizer",
    [["optimizer=adamw"], ["optimizer=custom", "optimizer._target_=torch.optim.AdamW"]],
)
def test_cautious_leaves_decoupled_decay_outside(lab, optimizer):
    def rule(p, grad, state, count):
        return p * (1 - LR * DECAY) + cautious(adam(grad, state, count), grad)

    found = trained(*optimizer, f"optimizer.weight_decay={DECAY}", "+modifier=cautious")
    assert_equal(found, by_formula(rule))


@pytest.mark.parametrize("kind", ["l2", "l1"])
def test_coupled_decay_is_part_of_the_gradient(lab, kind):
    def rule(p, grad, state, count):
        grad = grad + DECAY * (p if kind == "l2" else p.sign())
        return p + cautious(momentum(grad, state), grad)

    decay = [f"optimizer.weight_decay={DECAY}", f"optimizer.regularization={kind}"]
    assert_equal(trained("optimizer=sgd", *decay, "+modifier=cautious"), by_formula(rule))


def test_cautious_scales_by_a_thousand_at_most(lab):
    spec = Composer().config(["modifier=cautious"]).modifier["cautious"]
    grad = torch.ones(5000)
    grad[0] = -1
    step, _ = spec.modify(torch.ones(5000), {}, pipeline.ModifierContext(grad, grad, LR, 1))
    assert (float(step[0]), int(step.count_nonzero())) == (pytest.approx(1000), 1)


def test_graft(lab):
    def rule(p, grad, state, count):
        direction = momentum(grad, state)
        return p + direction / direction.norm() * 0.5 * adam(grad, state, count).norm()

    found = trained("optimizer=sgd", "+modifier=graft", "modifier.graft.lr_scale=0.5")
    assert_equal(found, by_formula(rule))


def test_lookahead(lab):
    def rule(p, grad, state, count):
        slow, fast = state.setdefault("slow", p), p * (1 - LR * DECAY) + adam(grad, state, count)
        if count % 5 == 0:
            fast = state["slow"] = slow + 0.5 * (fast - slow)
        return fast

    found = trained(f"optimizer.weight_decay={DECAY}", "+modifier=lookahead")
    assert_equal(found, by_formula(rule))


@pytest.mark.parametrize("order", [("cautious", "graft"), ("graft", "cautious")])
def test_they_stack_in_order(lab, order):
    def rule(p, grad, state, count):
        step, size = momentum(grad, state), adam(grad, state, count).norm()
        for name in order:
            grafted = step / step.norm().clamp(min=1e-300) * size
            step = cautious(step, grad) if name == "cautious" else grafted
        return p + step

    found = trained("optimizer=sgd", *(f"+modifier={name}" for name in order))
    assert_equal(found, by_formula(rule))


def test_a_step_that_the_scaler_skips_is_not_modified(lab):
    model = nn.Linear(2, 1)
    update = modified_update(model, *ALL, "modifier.lookahead.every_n_steps=1")
    scaler, before = torch.amp.GradScaler("cpu"), copy.deepcopy(model.state_dict())

    def overflowing():
        loss = model(torch.full((1, 2), torch.inf)).sum()
        scaler.scale(loss).backward()
        scaler.unscale_(update.optimizer)
        return loss

    update.apply(overflowing, scaler)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert update.modifiers.state_dict() == {}


def test_an_unknown_kind_of_decay_is_refused(project):
    Path("odd.py").write_text(
        "import torch\n"
        "class Odd(torch.optim.SGD):\n"
        "    def __init__(self, params, lr=0.1, weight_decay=0.1):\n"
        "        super().__init__(params, lr, weight_decay=weight_decay)\n"
    )
    custom = ["optimizer=custom", "optimizer._target_=odd.Odd", "+modifier=cautious"]
    with pytest.raises(UserError, match="decoupled_decay"):
        pipeline.train([*custom, *save_rows(), "trainer=stacked", "trainer.max_steps=1"])


def test_the_trainers_agree_and_resume_exactly(cli):
    shared = [*save_rows(), *ALL, "data.batch_size=16", "baseline=none", "objective=train/loss"]
    for trainer in ("lightning", "stacked"):
        for name, steps in ((trainer, 13), (f"{trainer}-cut", 7)):
            limit = [f"trainer={trainer}", f"trainer.max_steps={steps}", f"hydra.run.dir={name}"]
            assert cli("train", *shared, *limit).code == 0
        reordered = cli(
            "resume", name, "trainer.max_steps=13", "modifier=[cautious,graft,lookahead]"
        )
        assert "cannot change modifier" in reordered.err
        assert cli("resume", name, "trainer.max_steps=13").code == 0
        torch.testing.assert_close(last_weights(name), last_weights(trainer), rtol=0, atol=0)
    torch.testing.assert_close(last_weights("lightning"), last_weights("stacked"))

    assert cli("rerun", "stacked", "hydra.run.dir=again").code == 0
    assert_same_run("again", "stacked")
    assert cli("rerun", "stacked", "modifier=[]", "hydra.run.dir=plain").code == 0
    assert "modifier" not in RunFolder("plain").read_settings()
    modified, plain = (next(iter(last_weights(name).values())) for name in ("stacked", "plain"))
    assert not torch.allclose(modified, plain)


def test_a_stack_holds_trials_with_other_modifiers(cli):
    shared = [*save_rows(), "trainer=stacked", "trainer.max_steps=7", "baseline=none"]
    lists = ["[]", "[cautious,lookahead]", "[lookahead,cautious]"]
    outcome = cli("train", "-m", *shared, f"modifier={','.join(lists)}", "hydra.sweep.dir=sweep")
    assert outcome.code == 0, outcome.err
    assert len(json.loads(Path("sweep/sweep.json").read_text())["trials"]) == 3
    assert cli("train", *shared, f"modifier={lists[2]}", "hydra.run.dir=alone").code == 0
    assert_same_run("sweep/2", "alone")


def test_online_training_applies_them(project):
    x = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    shared = ["optimizer=sgd", "model=linear", "exporter=[]", "monitor=[]"]
    halved = ["+modifier=lookahead", "modifier.lookahead.every_n_steps=1", "optimizer.lr=0.2"]
    for name, overrides in {"halved": halved, "plain": ["optimizer.lr=0.1"]}.items():
        overrides = [*shared, *overrides, f"hydra.run.dir={name}"]
        with pipeline.OnlineTrainer(overrides, classes=2, minibatch_size=2) as trainer:
            for row in x:
                trainer.train_on_example(row, int(row[0] > 0))
    torch.testing.assert_close(last_weights("halved"), last_weights("plain"))


OWN_OPTIMIZER = """
import pytorch_lightning as pl, torch

class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 10)
    def forward(self, x):
        return self.layer(x.flatten(1))
    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
"""


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+exporter=train_step", "would leave out modifier=graft"),
        ("trainer=mine", "trainer=mine takes its own steps"),
        ("model=custom model._target_=own.Net", "that your module configures"),
        ("modifier.graft.optimizer=lbfgs", "'lbfgs' is not an update rule"),
        ("+modifier.graft.options.beta=0", "modifier.graft.options.beta: unknown key"),
        ("+modifier.graft.options.lr=1", "lr_scale sets its rate"),
    ],
)
def test_refusals(cli, overrides, message):
    Path("own.py").write_text(OWN_OPTIMIZER)
    if "mine" in overrides:
        assert cli("new", "trainer", "mine").code == 0
    outcome = cli("train", "+modifier=graft", *overrides.split(), "hydra.run.dir=run")
    assert message in outcome.err
    assert not Path("run").exists()


WRAPPED_LION = """
from pipeline import OptimizerSpec, hookimpl

class Silent(OptimizerSpec):
    def build(self, params):
        import pytorch_optimizer

        return pytorch_optimizer.Lion(params, lr=self.lr, weight_decay=self.weight_decay)

class Stated(Silent):
    decoupled_decay = True

@hookimpl
def pipeline_components():
    return {"silent": Silent, "stated": Stated}
"""


def test_a_plugin_that_does_not_state_its_kind_of_decay_is_asked(project):
    Path("plugins").mkdir()
    Path("plugins/wrapped.py").write_text(WRAPPED_LION)
    cautious = ["+modifier=cautious", f"optimizer.weight_decay={DECAY}"]
    with pytest.raises(UserError, match="set `decoupled_decay` in its class"):
        trained("optimizer=silent", *cautious)
    custom = ["optimizer=custom", "optimizer._target_=pytorch_optimizer.Lion"]
    expected = trained(*custom, "+optimizer.needs.decoupled_decay=true", *cautious)
    torch.testing.assert_close(trained("optimizer=stated", *cautious), expected, rtol=0, atol=0)
