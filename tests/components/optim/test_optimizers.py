"""Regularization, groups and accumulation, through real runs against plain loops."""

import pytest
import torch
from components.optim.plain import Net, assert_same, batches, loop, loss_of
from torch import nn

from pipeline import UserError
from pipeline.components.optim.build import build_update
from pipeline.components.optim.groups import parameter_groups
from pipeline.components.optim.probe import Probe, construct, observe
from pipeline.components.optim.specs import SGD, Adagrad, Adam, AdamW, CustomOptimizer, Muon
from pipeline.core.plugin.optimizer import OptimizerNeeds

PENALTIES = {"l2": lambda p: p, "l1": torch.sign, "l1l2": lambda p: p.sign() + p}
REFERENCES = {
    SGD: lambda params: torch.optim.SGD(params, 0.05, momentum=0.9),
    Adam: lambda params: torch.optim.Adam(params, 0.05),
    Adagrad: lambda params: torch.optim.Adagrad(params, 0.05),
}


def penalised(net, optimizer, kind, strength, clip=None):
    def update(closure):
        closure()
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        for param in net.parameters():
            param.grad += strength * PENALTIES[kind](param.detach())
        optimizer.step()

    return loop(net, optimizer, update)


@pytest.mark.parametrize("kind", PENALTIES)
@pytest.mark.parametrize("spec", REFERENCES)
def test_regularization_adds_to_the_gradient(spec, kind):
    net, reference = Net(), Net()
    update = build_update(spec(lr=0.05, weight_decay=0.1, regularization=kind), net)
    loop(net, update.optimizer, update.apply)
    penalised(reference, REFERENCES[spec](reference.parameters()), kind, 0.1)
    assert_same(dict(net.state_dict()), reference, 1e-5)


def test_a_run_clips_first_and_then_adds_the_penalty(lab):
    weights = lab.train(
        *("optimizer=sgd", "optimizer.lr=0.05", "optimizer.weight_decay=0.01"),
        *("optimizer.regularization=l1l2", "trainer.gradient_clip_val=0.1"),
    )
    net = Net()
    assert_same(weights, penalised(net, REFERENCES[SGD](net.parameters()), "l1l2", 0.01, clip=0.1))


@pytest.mark.parametrize("name", ["adamw", "muon", "lion"])
def test_decoupled_decay_has_no_regularization_key(lab, name):
    assert "regularization" in lab.refusal(f"optimizer={name}", "+optimizer.regularization=l1")


def test_groups_set_rates_and_decay_or_freeze(lab):
    groups = (
        "[{pattern: first, freeze: true}, {pattern: *.bias, weight_decay: 0},"
        " {pattern: head.*, lr: 0.1}]"
    )
    weights = lab.train(f"optimizer.groups={groups}", "optimizer.weight_decay=0.5")
    net = Net()
    by_hand = [
        {"params": [net.second.weight]},
        {"params": [net.second.bias, net.head.bias], "weight_decay": 0},
        {"params": [net.head.weight], "lr": 0.1},
    ]
    assert_same(weights, loop(net, torch.optim.AdamW(by_hand, weight_decay=0.5)))


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([{"pattern": "haed.bias", "lr": 1}], "matches no parameter. Did you mean 'head.bias'"),
        ([{"pattern": "*", "lr": 1}, {"pattern": "head", "lr": 2}], "Put it before"),
        ([{"pattern": "*", "freeze": True}], "freezes them all"),
    ],
)
def test_groups_that_cannot_be_meant_are_refused(groups, message):
    with pytest.raises(UserError, match=message):
        build_update(AdamW(groups=groups), Net())


def test_a_tied_parameter_is_in_one_group_under_either_name():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    net[1].weight = net[0].weight
    groups = parameter_groups(SGD(groups=[{"pattern": "1.weight", "lr": 1}]), net)
    assert [group["param_names"] for group in groups] == [["0.bias", "1.bias"], ["0.weight"]]


@pytest.mark.parametrize("weighted", [False, True])
def test_four_batches_of_8_equal_one_of_32(lab, weighted):
    """Each epoch's last window holds two batches, of 8 rows and of 1."""
    common = ["optimizer=sgd", "optimizer.lr=0.05", *["data.weight=w"] * weighted]
    whole = lab.train(*common, "data.batch_size=32")
    losses = lab.history("train/loss")
    accumulated = lab.train(*common, "data.batch_size=8", "trainer.accumulate_grad_batches=4")
    torch.testing.assert_close(accumulated, whole, atol=1e-6, rtol=0)
    assert lab.history("train/loss") == pytest.approx(losses, abs=1e-6)
    net = Net()
    assert_same(whole, loop(net, REFERENCES[SGD](net.parameters()), size=32, weighted=weighted))


def test_a_last_batch_of_one_row_uses_the_running_statistics(lab):
    weights = lab.train(
        "optimizer=sgd", "optimizer.lr=0.05", "+model.norm=true", "data.batch_size=20"
    )
    net = Net(norm=True)
    optimizer = REFERENCES[SGD](net.parameters())
    for rows in batches(20, 8):
        net.train(rows.start != 40)
        optimizer.zero_grad()
        loss_of(net, rows).backward()
        optimizer.step()
    assert_same(weights, net)


@pytest.mark.parametrize("spec", [SGD, Adam, AdamW, Adagrad])
def test_the_plain_optimizers_are_fused_and_declare_what_a_probe_finds(spec):
    spec, net = spec(weight_decay=0.1), Net()
    assert observe(Probe(spec, parameter_groups(spec, net))) == spec.needs == OptimizerNeeds()
    assert build_update(spec, net).optimizer.param_groups[0]["fused"]


@pytest.mark.parametrize("spec", [SGD, Adam, AdamW, Adagrad])
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.bfloat16, 11), (torch.float16, 11), (torch.float32, 22)], ids=str
)
def test_16_bits_and_slices_move_as_under_the_unfused_optimizer(spec, dtype, width):
    values = torch.linspace(-1, 1, 9 * width).view(9, width).to(dtype)
    ours, plain = nn.Parameter(values[:, :11]), nn.Parameter(values[:, :11].double())
    optimizer = construct(spec(lr=0.1, weight_decay=0), [{"params": [ours]}])
    momentum = {"momentum": 0.9} if spec is SGD else {}
    reference = getattr(torch.optim, spec.__name__)([plain], 0.1, weight_decay=0, **momentum)
    for param, stepper in [(ours, optimizer), (plain, reference)] * 2:
        stepper.zero_grad()
        (param - 2).square().sum().backward()
        stepper.step()
    torch.testing.assert_close(ours.double(), plain, rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    "spec", [SGD(lr=0.5, momentum=0), CustomOptimizer(_target_="torch.optim.SGD", fused=True)]
)
def test_a_checkpoint_of_fused_sgd_goes_on_in_16_bits_on_a_cpu(spec):
    param = nn.Parameter(torch.ones(32, dtype=torch.bfloat16))
    optimizer = construct(spec, [{"params": [param]}])
    optimizer.load_state_dict(torch.optim.SGD([param], 0.5, fused=True).state_dict())
    param.sum().backward()
    optimizer.step()
    assert param.tolist() == [0.5] * 32


@pytest.mark.parametrize("lr", [0, 1e-12, 1e30])
def test_an_extreme_rate_is_not_taken_for_an_ignored_decay(lr):
    assert build_update(Muon(lr=lr, head="head"), Net()).optimizer.param_groups[0]["lr"] == lr


@pytest.mark.parametrize(
    ("spec", "ends"),
    [
        (SGD(), "0.001, 0.9"),
        (CustomOptimizer(_target_="torch.optim.RMSprop"), "0.000333, 0.3"),
        (CustomOptimizer(_target_="torch.optim.RMSprop", lr=3), "0.1, 90"),
        (
            CustomOptimizer(_target_="pytorch_optimizer.Lookahead", optimizer="torch.optim.Rprop"),
            "0.000333, 0.3",
        ),
    ],
)
def test_the_search_space_lies_around_the_default_rate(spec, ends):
    assert spec.search_space() == {"lr": f"tag(log, interval({ends}))"}
