import numpy as np
import pytest
import torch

from pipeline.components.data.splits import TensorSplit
from pipeline.components.models.build import build_model, check_model
from pipeline.components.models.loss import build_loss
from pipeline.components.models.specs import CustomModel
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Data, Schema

NETWORKS = """
import torch
from torch import nn

class Sized(nn.Sequential):
    def __init__(self, in_features, num_classes, width=4):
        super().__init__(nn.Linear(in_features, width), nn.Linear(width, num_classes))

class Fixed(nn.Module):
    def __init__(self, takes=5, gives=3, then="outputs"):
        super().__init__()
        self.layer, self.then = nn.Linear(takes, gives), then

    def forward(self, inputs):
        outputs = self.layer(inputs)
        if self.then == "raise":
            raise RuntimeError("my own size check")
        if self.then == "typo":
            return self.leyer(outputs)
        return {"outputs": outputs, "flat": outputs[:, 0], "pair": (outputs, inputs)}[self.then]

class Noisy(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(5), nn.Dropout().eval(), nn.LazyLinear(3))

    def forward(self, inputs):
        return super().forward(inputs + torch.rand(1))

class Ending(nn.Linear):
    def __init__(self, outputs, then):
        super().__init__(5, outputs)
        self.then = then

    def forward(self, inputs):
        logits = super().forward(inputs)
        return {
            "softmax": logits.softmax(1),
            "sigmoid": logits[:, :1].sigmoid().squeeze(1),
            "log_softmax": logits.log_softmax(1),
            "small": logits.abs() / 100,
        }[self.then]

def summed(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, reduction="sum")

def not_a_network():
    return 3
"""


@pytest.fixture(autouse=True)
def networks(project, monkeypatch):
    (project / "nets.py").write_text(NETWORKS)
    monkeypatch.syspath_prepend(project)


def checked(target, task="classification", classes=3, categories=(), **arguments):
    schema = Schema(task=task, input_shape=(5,), outputs=classes, categories=categories)
    targets = np.zeros(8, np.int64) if task == "classification" else np.zeros((8, 1), np.float32)
    data = Data(schema, {"train": TensorSplit(np.ones((8, 5), np.float32), targets)}, "", None)
    spec = CustomModel(_target_=target, **arguments)
    model = build_model(Config.model_construct(model=spec), schema)
    check_model(model, data, build_loss(spec, schema))
    return model


def test_sizes_that_the_constructor_asks_for_come_from_the_data():
    model = checked("nets.Sized", width=7)
    assert [list(layer.weight.shape) for layer in model] == [[7, 5], [3, 7]]
    assert checked("nets.Sized", categories=(100,)).network[0].in_features == 4 + 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"takes": 9}, r"gets float32 of shape \[rows, 5\].*\[rows, 3\].*\n.*nets.py:15"),
        ({"categories": (100,)}, r"Fixed cannot read .* gets float32 of shape \[rows, 14\]"),
        ({"gives": 4}, r"gave float32 of shape \[rows, 4\].*needs outputs of shape \[rows, 3\]"),
        ({"then": "pair"}, "gave a tuple"),
        ({"loss": "torch.nn.MSELoss"}, "MSELoss does not fit one class for each row"),
        ({"loss": "torch.nn.MultiLabelMarginLoss"}, r"model.loss does not fit.*targets as int64"),
        ({"take": 5}, "Did you mean 'model.takes'"),
    ],
)
def test_a_misfit_is_explained_with_the_shapes(arguments, message):
    with pytest.raises(UserError, match=message):
        checked("nets.Fixed", **arguments)


def test_a_target_must_give_a_module():
    with pytest.raises(UserError, match=r"Name an nn\.Module class"):
        checked("nets.not_a_network")


@pytest.mark.parametrize(("then", "fault"), [("raise", RuntimeError), ("typo", AttributeError)])
def test_other_faults_in_the_users_code_are_left_as_they_are(then, fault):
    with pytest.raises(fault):
        checked("nets.Fixed", then=then)


def test_the_check_builds_lazy_layers_and_changes_nothing_else():
    torch.manual_seed(0)
    before = torch.get_rng_state()
    model = checked("nets.Noisy")
    assert torch.equal(torch.get_rng_state(), before)
    assert model[0].num_batches_tracked == 0
    assert [layer.training for layer in model] == [True, False, True]
    assert model[2].weight.shape == (3, 5)


@pytest.mark.parametrize("then", ["outputs", "flat"])
def test_one_number_a_row_serves_for_one_target_or_two_classes(then):
    rows = torch.randn(4, 5)
    model = checked("nets.Fixed", "regression", 1, gives=1, then=then)
    assert torch.equal(model(rows), model.layer(rows))
    model = checked("nets.Fixed", "classification", 2, gives=1, then=then)
    program = torch.export.export(model, (rows,)).module()
    torch.testing.assert_close(program(rows).softmax(1)[:, 1:], model.layer(rows).sigmoid())


def test_a_network_that_ends_in_probabilities_is_refused():
    for then, classes in (("softmax", 3), ("sigmoid", 2)):
        with pytest.raises(UserError, match="Ending ends in a sigmoid or a softmax"):
            checked("nets.Ending", classes=classes, then=then)
    for then in ("log_softmax", "small"):
        assert checked("nets.Ending", then=then).then == then
    assert checked("nets.Ending", "regression", classes=1, then="sigmoid").then == "sigmoid"


def test_a_loss_function_that_sums_is_refused_before_a_run_exists(cli, project):
    outcome = cli("train", "model.loss=nets.summed", "trainer=stacked", "hydra.run.dir=run")
    assert (outcome.code, "so it is a sum" in outcome.err) == (2, True)
    assert not (project / "run").exists()
