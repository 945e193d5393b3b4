"""`trainer=stacked` against the default trainer, and each trial against itself alone."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from components.trainers.stacked.stacking import alone, assert_close, jobs, together
from faults import plan_fault
from PIL import Image
from plain_training import assert_same_run, last_weights, save_rows
from repository import ROOT
from torch.nn.functional import cross_entropy

from pipeline import UpdateRuleSpec, UserError
from pipeline.components.models.loss import MeanLoss
from pipeline.components.optim.specs import SGD, AdamW
from pipeline.components.tasks.classification import Classification
from pipeline.components.trainers.stacked.fit import Stack
from pipeline.components.trainers.stacked.gradients import _losses_and_gradient
from pipeline.components.trainers.stacked.method import choose_method
from pipeline.components.trainers.stacked.trial import is_batchable
from pipeline.core.errors import Interrupted
from pipeline.run.parts import build
from pipeline.store.folder import RunFolder

NARROW = "model.hidden=[8,5]"
CLIPPED = ["trainer.gradient_clip_val=0.3", "scheduler=cosine"]
GROUPS = "optimizer.groups=[{pattern: head, lr: 0.01}, {pattern: *.bias, weight_decay: 0}]"


def own(name, *overrides):
    return [
        "model=custom",
        f"model._target_=components.trainers.stacked.stacking.{name}",
        *overrides,
    ]


def custom(target):
    return ["optimizer=custom", f"optimizer._target_={target}"]


@pytest.fixture(autouse=True)
def _rows(project):
    random = np.random.default_rng(1)
    save_rows(w=random.uniform(0.2, 3, 101), amount=random.normal(size=(101, 2)))
    Path("plugins").mkdir()
    shutil.copy(ROOT / "plugins/lion.py", "plugins")


@pytest.fixture
def stacks(monkeypatch):
    """Every stack that is made."""
    made, init = [], Stack.__init__
    monkeypatch.setattr(Stack, "__init__", lambda s, trials: made.append(s) or init(s, trials))
    return made


@pytest.mark.parametrize(
    "overrides",
    [
        [NARROW, "model.dropout=0.3", "data.weight=w", *CLIPPED],
        [NARROW, "data.target=amount", "optimizer.weight_decay=0.1", "optimizer.regularization=l1"],
        [NARROW, "optimizer=adamw", "optimizer.lr=0.01", "optimizer.weight_decay=0.5", GROUPS],
        ["model=linear", "optimizer=adam", "optimizer.weight_decay=0.1"],
        [NARROW, *custom("components.trainers.stacked.stacking.Remembering")],
        own("Gated", "+model.dropout=0.2", "optimizer.groups=[{pattern: head, freeze: true}]"),
        own("Turned", "optimizer=adagrad"),
        own("Constrained", "optimizer=adagrad"),
        own("Repeated", "data.batch_size=20"),  # Its batch norm meets a last batch of one row.
        ["model=cnn", "model.channels=[2]", "model.hidden=[]", "trainer.batched=true"],
    ],
)
def test_a_batched_run_agrees_with_the_default_trainer(overrides, stacks):
    overrides = ["optimizer=sgd", *overrides]
    shared = [override for override in overrides if not override.startswith("trainer.batched")]
    batched, default = alone(overrides), alone([*shared, "trainer=lightning"])
    assert stacks
    assert_close(batched, default)
    found, expected = (RunFolder(path).read_result() for path in (batched, default))
    assert (found.steps, found.objective) == (expected.steps, pytest.approx(expected.objective))


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (own("Awkward", "+model.habit=counts"), "outside its tensors"),
        (own("Awkward", "+model.habit=draws"), "outside its tensors"),
        (own("Awkward", "+model.habit=noise"), "other than for dropout"),
        ([NARROW, *custom("torch_optimizer.Adahessian")], "more than one gradient"),
    ],
)
def test_what_cannot_be_batched_trains_alone_and_says_why(overrides, reason, stacks, capsys):
    overrides = ["optimizer=sgd", *overrides]
    assert_close(alone(overrides), alone([*overrides, "trainer=lightning"]))
    assert not stacks
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (own("Awkward", "+model.habit=branches"), "torch.vmap cannot batch"),
        (own("Awkward", "+model.habit=hooks_weights"), "hooks on its gradients"),
        (own("Awkward", "+model.habit=hooks_sums"), "hooks on its gradients"),
        (own("Awkward", "+model.habit=hooks_outputs"), "hooks on its gradients"),
        (own("Awkward", "+model.habit=lists"), "through a plain list"),
        (["model=cnn", "model.channels=[2]", "model.hidden=[]"], "slower batched"),
    ],
)
def test_the_other_reasons_to_train_alone_are_found(overrides, reason):
    (job,) = jobs([overrides])
    method = choose_method(job.config, job.data, build(job.config, job.data).model, batched=None)
    assert (method.gradients, reason in method.why_alone) == (None, True)


def test_a_trial_equals_itself_alone_whatever_its_neighbours_do(stacks):
    trials = [
        ["seed=1", "optimizer.lr=0.01"],
        ["seed=1", "optimizer.lr=0.03", "optimizer.betas=[0.5,0.9]", "model.dropout=0.5"],
        ["seed=2", "optimizer=sgd", "scheduler=one_cycle", "trainer.max_steps=4"],
        ["seed=3", "optimizer=sgd", "optimizer.lr=0.1", *CLIPPED, "model.dropout=0.1"],
        ["seed=4", "optimizer=lion", "optimizer.weight_decay=0.1", GROUPS],
        ["seed=5", *custom("components.trainers.stacked.stacking.Remembering")],
        ["seed=6", "optimizer.lr=0", "monitor=early_stopping", "monitor.early_stopping.patience=1"],
        ["seed=7", "optimizer=sgd", "optimizer.lr=1e30"],
    ]
    common = [NARROW, "trainer.max_epochs=5"]
    listed = jobs(trials, common)
    results = together(listed)
    assert (len(stacks[0].trials), stacks[0].differs) == (8, set())
    assert results[-1].failure_kind == "diverged"
    assert results[-2].stopped["by"] == "early_stopping"
    for job, overrides in zip(listed, trials[:-1], strict=False):
        assert_same_run(job.path, alone(overrides, common))


@pytest.mark.parametrize(
    ("model", "first", "size"),
    [
        (own("Gated", "+model.dropout=0"), ["+model.dropout=0.4"], 2),
        (own("Projected", "+model.hidden=true"), [], 2),
        (own("Projected", "+model.hidden=false"), [], 1),
        (own("Constrained"), ["optimizer=adagrad"], 2),
        ([NARROW, "model.batch_norm=true"], ["model.dropout=0.4"], 2),
    ],
)
def test_a_users_module_in_a_stack_equals_itself_alone(model, first, size, stacks):
    trials = [["seed=2", *first], ["seed=3"]]
    listed = jobs(trials, model)
    together(listed)
    assert len(stacks[0].trials) == size
    for job, overrides in zip(listed, trials, strict=True):
        assert_same_run(job.path, alone(overrides, model))


@pytest.mark.parametrize(
    "term", ["lr / self.lr / 10", "(0.1 if self.weight_decay > 0.2 else 0)", "lr / self._peak / 10"]
)
def test_a_rule_that_reads_its_own_rate_or_decay_gets_each_trials(term, stacks):
    Path("plugins/shrinking.py").write_text(
        "from pipeline import UpdateRuleSpec, hookimpl\n"
        "class Shrinking(UpdateRuleSpec):\n"
        "    _peak: float\n"
        "    def model_post_init(self, context):\n"
        f"        self._peak = {'self.lr' if '_peak' in term else 0}\n"
        "    def update(self, param, grad, state, lr, step):\n"
        f"        return param - lr * grad - {term} * param, {{}}\n"
        "@hookimpl\n"
        "def pipeline_components():\n"
        "    return {'shrinking': Shrinking}\n"
    )
    common = [NARROW, "optimizer=shrinking"]
    trials = [[f"optimizer.lr={v / 10}", f"optimizer.weight_decay={v}"] for v in (0.1, 0.3)]
    listed = jobs(trials, common)
    together(listed)
    assert len(stacks[0].trials) == 2
    assert_close(listed[1].path, alone([*trials[1], "trainer=lightning"], common))


def test_a_run_that_began_batched_despite_its_hooks_goes_on_with_a_warning(monkeypatch, cli):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(
            "pipeline.components.trainers.stacked.method.has_gradient_hooks", lambda _: False
        )
        path = alone(own("Awkward", "+model.habit=hooks_weights"))
    outcome = cli("resume", str(path), "trainer.max_epochs=4")
    assert RunFolder(path).read_result().steps == 12
    assert "wrong since the model has hooks on its gradients" in outcome.err


def test_augmented_images_in_a_stack_are_those_of_the_default_trainer(stacks):
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(30, 6, 6))):
        (folder := Path("images", "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    common = ["data=images", "data.path=images", "data.size=6", "data.flip=true", NARROW]
    common += ["data.batch_size=8", "optimizer=sgd"]
    listed = jobs([["seed=1"], ["seed=2"], ["seed=1", "optimizer.lr=0.1"]], common)
    together(listed)
    assert len(stacks[0].trials) == 3
    assert_close(listed[1].path, alone(["seed=2", "trainer=lightning"], common))


def test_trials_resume_from_different_steps_bit_for_bit():
    trials = [
        ["seed=1", "model.dropout=0.2", "scheduler=plateau", "scheduler.patience=0"],
        ["seed=2", "optimizer=sgd", "scheduler=linear", "monitor=fault"],
        ["seed=3", *custom("schedulefree.AdamWScheduleFree")],
    ]
    plan_fault("never", "raise")
    whole, cut = jobs(trials, [NARROW]), jobs(trials, [NARROW])
    together(whole)
    plan_fault(4, signal.SIGINT.name)
    with pytest.raises(Interrupted):
        together(cut)
    # The first had made its step when the signal came.
    assert [RunFolder(job.path).read_result().steps for job in cut] == [5, 4, 4]
    together(cut)
    for resumed, unbroken in zip(cut, whole, strict=True):
        assert_same_run(resumed.path, unbroken.path)
    # A view would have saved its neighbours' weights too.
    weights = last_weights(cut[0].path).values()
    assert all(value.untyped_storage().nbytes() == value.nbytes for value in weights)


def test_only_rules_of_plain_arithmetic_are_batched():
    class Layerwise(UpdateRuleSpec):
        def update(self, param, grad, state, lr, step):
            return param - lr * grad / grad.norm(), {}

    class ByShape(UpdateRuleSpec):
        def update(self, param, grad, state, lr, step):
            return param - lr * grad * (param.ndim > 1), {}

    class Late(UpdateRuleSpec):
        def update(self, param, grad, state, lr, step):
            return param - lr * (grad.tanh() if step > 5 else grad), {}

    class Rescaled(AdamW):
        def build(self, params):
            return super().build([group | {"lr": group["lr"] * 10} for group in params])

    config, params = jobs([["optimizer=lion"]])[0].config, {"weight": torch.ones(2, 2)}
    rules = [config.optimizer, SGD(nesterov=True), AdamW()]
    rules += [Layerwise(), ByShape(), Late(), Rescaled()]
    found = [is_batchable(config.model_copy(update={"optimizer": rule}), params) for rule in rules]
    assert found == [True] * 3 + [False] * 4


def test_trials_that_differ_in_rate_and_decay_share_one_update(stacks):
    trials = [
        [f"optimizer={name}", f"optimizer.lr={v / 10}", f"optimizer.weight_decay={v}"]
        for name in ("sgd", "adam", "adamw", "lion")
        for v in (0.1, 0.3)
    ]
    together(jobs(trials, [NARROW, "trainer.max_steps=1"]))
    assert [len(rules.optimizers) for rules in stacks[0].rules] == [2] * 4


def test_what_it_cannot_do_is_refused():
    Path("lit.py").write_text(
        "import pytorch_lightning as pl, torch\n"
        "class Mine(pl.LightningModule):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.layer = torch.nn.Linear(6, 3)\n"
    )
    with pytest.raises(UserError, match="Mine, which is a LightningModule"):
        alone(["model=custom", "model._target_=lit.Mine"])
    with pytest.raises(UserError, match=r"trainer\.batched=true, but optimizer=lbfgs"):
        alone(["optimizer=lbfgs", "trainer.batched=true"])


@pytest.mark.parametrize(("rows", "classes"), [(128, 2), (17, 3), (1, 10), (49, 40)])
def test_cross_entropy_by_hand_has_autograds_bits(rows, classes):
    torch.manual_seed(rows)
    outputs, targets = 5 * torch.randn(3, rows, classes), torch.randint(classes, (3, rows))
    loss = MeanLoss(cross_entropy, Classification(None))
    found = _losses_and_gradient(loss, outputs, targets, None)
    outputs.requires_grad_()
    each = cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="none")
    losses = each.view(3, rows).mean(1)
    expected = (losses, *torch.autograd.grad(losses.sum(), outputs))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

    targets[0, 1:] = -100  # One trial's ignored rows change no bit of another's result.
    losses, grad = _losses_and_gradient(loss, outputs.detach(), targets, None)
    torch.testing.assert_close(losses[0], cross_entropy(outputs[0], targets[0]))
    assert torch.equal(losses[1:], found[0][1:])
    assert torch.equal(grad[1:], found[1][1:])
