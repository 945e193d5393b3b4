import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, mean_absolute_error, mean_squared_error

from pipeline.components.models.loss import build_loss
from pipeline.components.models.specs import MLP
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Schema

OWN_LOSSES = """
import torch

def per_row(outputs, targets, power=1):
    return (outputs - targets).abs().pow(power).mean(1)

def whole_batch(outputs, targets):
    return (outputs - targets).abs().mean()

class Learned(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
"""


@pytest.fixture
def own_losses(project, monkeypatch):
    (project / "losses.py").write_text(OWN_LOSSES)
    monkeypatch.syspath_prepend(project)


@pytest.fixture(params=["unweighted", "weighted"])
def weights(request):
    torch.manual_seed(0)
    return torch.rand(20) + 0.1 if request.param == "weighted" else None


def loss_for(task, outputs, choice=None):
    return build_loss(MLP(loss=choice), Schema(task=task, input_shape=(1,), outputs=outputs))


@pytest.mark.parametrize(
    ("classes", "choice"),
    [(4, None), (4, "torch.nn.CrossEntropyLoss"), (2, "torch.nn.BCEWithLogitsLoss")],
)
def test_classification_equals_scikit_learns_log_loss(classes, choice, weights):
    logits, targets = torch.randn(20, classes), torch.arange(20) % classes
    expected = log_loss(targets, logits.double().softmax(1), sample_weight=weights)
    got = loss_for("classification", classes, choice)(logits, targets, weights)
    assert got.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("choice", "reference"),
    [
        (None, mean_squared_error),
        ("torch.nn.L1Loss", mean_absolute_error),
        ("torch.nn.functional.l1_loss", mean_absolute_error),
        ({"_target_": "torch.nn.SmoothL1Loss", "beta": 0.0}, mean_absolute_error),
        ("losses.per_row", mean_absolute_error),
        ({"_target_": "losses.per_row", "power": 2}, mean_squared_error),
    ],
)
def test_regression_equals_scikit_learns_error(own_losses, choice, reference, weights):
    outputs, targets = torch.randn(2, 20, 3)
    got = loss_for("regression", 3, choice)(outputs, targets, weights)
    assert got.item() == pytest.approx(reference(targets, outputs, sample_weight=weights), rel=1e-5)


def test_next_token_is_the_mean_over_positions_then_rows(weights):
    logits, targets = torch.randn(20, 5, 7), torch.randint(7, (20, 5))
    rows = -logits.log_softmax(2).gather(2, targets[..., None]).mean((1, 2))
    got = loss_for("next_token", 7)(logits, targets, weights)
    assert got.item() == pytest.approx(np.average(rows, weights=weights), rel=1e-5)


def test_weights_in_the_config_reach_a_torch_loss_as_a_tensor():
    logits, targets = torch.randn(20, 2), torch.arange(20) % 2
    loss = loss_for(
        "classification", 2, {"_target_": "torch.nn.CrossEntropyLoss", "weight": [1, 3]}
    )
    expected = log_loss(targets, logits.double().softmax(1), sample_weight=1 + 2 * targets)
    assert loss(logits, targets, None).item() == pytest.approx(expected, rel=1e-5)


def test_a_loss_that_averages_by_itself_refuses_weights(own_losses):
    loss = loss_for("regression", 1, "losses.whole_batch")
    assert loss(torch.zeros(2, 1), torch.ones(2, 1), None) == 1
    with pytest.raises(UserError, match="one value per row"):
        loss(torch.zeros(2, 1), torch.ones(2, 1), torch.ones(2))


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("torch.nn.L1Los", "Did you mean 'torch.nn.L1Loss'"),
        ("huber", "such as torch.nn.L1Loss"),
        ({"delta": 2}, r"\+model.loss._target_="),
        ({"_target_": "torch.nn.HuberLoss", "delt": 2}, "Did you mean 'model.loss.delta'"),
        ({"_target_": "losses.per_row", "pwer": 2}, "Did you mean 'model.loss.power'"),
        ({"_target_": "torch.nn.L1Loss", "reduction": "sum"}, "must be a mean"),
        ("losses.Learned", "would not be trained"),
    ],
)
def test_a_loss_that_cannot_work_is_refused_with_the_fix(own_losses, choice, message):
    with pytest.raises(UserError, match=message):
        loss_for("regression", 1, choice)
