"""The one update step, under each of its callers."""

import warnings
from typing import ClassVar

import pytest
import torch
import torch_optimizer
from components.optim.plain import Net, X, Y, assert_same, batches, loop, loss_of, stepped
from safetensors.torch import load_file

import pipeline
from pipeline.components.optim.build import build_update
from pipeline.components.optim.specs import SGD, AdamW, CustomOptimizer, FromModel
from pipeline.core.compat import torch as compat
from pipeline.core.plugin.optimizer import OptimizerNeeds
from pipeline.testing import check
from pipeline.testing.problems import Problem

ADAHESSIAN = ["optimizer=custom", "optimizer._target_=torch_optimizer.Adahessian"]


@pytest.mark.filterwarnings("ignore:Using backward")
def test_adahessian_trains_alike_offline_and_online_and_in_the_checks(lab, monkeypatch):
    # Its random signs would come from another place in the random stream.
    monkeypatch.setattr(torch, "randint_like", lambda like, **_: (like > 0).float())
    net = Net()
    optimizer = torch_optimizer.Adahessian(net.parameters())

    def update(closure):
        optimizer.step(lambda: closure(create_graph=True))

    loop(net, optimizer, update, steps=2)
    assert_same(lab.train(*ADAHESSIAN, "trainer.max_steps=2"), net)

    model = ["model=custom", "model._target_=components.optim.plain.Net", "exporter=[]"]
    with pipeline.OnlineTrainer([*ADAHESSIAN, *model], classes=3, minibatch_size=16) as online:
        for x, y in zip(X[:32], Y[:32], strict=True):
            online.train_on_example(x, y)
    assert_same(load_file(online.run.path / "model.safetensors"), net)
    spec = CustomOptimizer(_target_="torch_optimizer.Adahessian")
    before, after = Problem(spec).losses_around(20)
    assert after < 0.99 * before


def test_the_step_changes_neither_the_optimizer_nor_the_warning_filters():
    spec = CustomOptimizer(
        _target_="torch_optimizer.Adahessian", regularization="l1", weight_decay=1
    )
    stepped(SGD(), 1)  # The first optimizer imports modules that add filters.
    filters = list(warnings.filters)
    stepped(spec, 1)
    assert warnings.filters == filters
    assert "step" not in vars(build_update(spec, Net()).optimizer)


def test_declared_needs_replace_the_probe_until_build_is_overridden():
    built = []

    class Deaf(torch.optim.SGD):
        def step(self):
            super().step()

    class Undeclared(SGD):
        def build(self, params):
            built.append(params)
            return Deaf(params, self.lr)

    class Declared(Undeclared):
        needs: ClassVar = OptimizerNeeds(gradient_first=True)

    net = Net()
    loop(net, torch.optim.SGD(net.parameters(), 0.03))
    assert_same(stepped(Declared()), net)
    assert len(built) == 1
    assert Undeclared.needs is None
    assert_same(stepped(Undeclared()), net)


def test_a_new_rule_in_a_subclass_of_a_built_in_is_the_one_that_trains():
    class Plain(AdamW):
        def update(self, param, grad, state, lr, step):
            return param - lr * grad, {}

    net = Net()
    loop(net, torch.optim.SGD(net.parameters(), 0.1))
    assert_same(stepped(Plain(lr=0.1, weight_decay=0)), net)


def test_under_loss_scaling_the_penalty_is_added_to_unscaled_gradients():
    spec, net = SGD(weight_decay=0.1, regularization="l1"), Net()
    update, scaler = build_update(spec, net), torch.amp.GradScaler("cpu")
    for rows in batches(16, 8):

        def gradients(rows=rows):
            update.optimizer.zero_grad()
            update.backward(scaler.scale(loss := loss_of(net, rows)))
            scaler.unscale_(update.optimizer)
            return loss

        update.apply(gradients, scaler)
    assert_same(stepped(spec), net)


def test_from_model_has_no_keys_and_builds_nothing(project):
    assert FromModel(name="from_model").model_dump() == {"name": "from_model"}
    with pytest.raises(ValueError, match="from_model has no 'lr'"):
        FromModel(lr=0.1)
    with pytest.raises(pipeline.UserError, match="configure_optimizers"):
        build_update(FromModel(), Net())
    with pytest.raises(pipeline.UserError, match="no optimizer of its own"):
        check("optimizer=from_model")
    with (
        pytest.raises(pipeline.UserError, match="configure_optimizers"),
        pipeline.OnlineTrainer(["optimizer=from_model"], classes=3) as online,
    ):
        online.train_on_example(X[0], 0)


def test_the_onnx_converter_gives_what_torchs_public_function_gives():
    program = torch.export.export(torch.nn.Linear(4, 2), (torch.from_numpy(X),))
    options = {"input_names": ["rows"], "optimize": False, "verbose": False}
    public = torch.onnx.export(program, opset_version=20, **options).model_proto
    assert compat.export_onnx(program, 20, input_names=["rows"]).model_proto == public


def test_torchs_private_names_still_mean_what_they_did():
    assert isinstance(torch.nn.BatchNorm2d(1), compat.BatchNorm)
    assert isinstance(torch.nn.ConvTranspose1d(1, 1, 1), compat.Convolution)
    assert torch.ops.aten.nll_loss_forward.default in compat.decompositions(["nll_loss_forward"])
    assert compat.tree_leaves({"a": [1, (2,)]}) == [1, 2]
    optimizer = torch.optim.SGD(Net().parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    compat.allow_scheduler_step(optimizer)
    with warnings.catch_warnings(action="error"):
        schedule.step()
