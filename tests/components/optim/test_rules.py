"""Optimizers that are written as pure update rules."""

import io

import pytest
import pytorch_optimizer
import torch
from components.optim.plain import Net, assert_same, loop

from pipeline import UpdateRuleSpec
from pipeline.components.optim.groups import parameter_groups
from pipeline.components.optim.specs import SGD, Adam, AdamW

GROUPS = [{"pattern": "head", "lr": 0.1, "weight_decay": 0.3}]


@pytest.mark.parametrize(
    "spec",
    [
        SGD(momentum=0),
        SGD(weight_decay=0.1, groups=GROUPS),
        SGD(nesterov=True),
        Adam(weight_decay=0.1, betas=(0.8, 0.9), groups=GROUPS),
        AdamW(eps=1e-3, groups=GROUPS),
    ],
)
def test_the_built_in_rules_equal_torchs_optimizers(spec):
    net, reference = Net(), Net()
    loop(net, UpdateRuleSpec.build(spec, parameter_groups(spec, net)), steps=30)
    optimizer = spec.build(parameter_groups(spec, reference))
    assert type(optimizer).__module__.startswith("torch.optim")
    assert_same(dict(net.state_dict()), loop(reference, optimizer, steps=30), 1e-5)


class Recording(UpdateRuleSpec):
    def init(self, param):
        return {"step": torch.tensor(0), "before": param}

    def update(self, param, grad, state, lr, step):
        return param - lr * grad, {"step": step.long(), "before": param}


def test_the_step_can_be_read_and_set_and_is_saved_with_the_state():
    spec, net = Recording(), Net()
    optimizer = spec.build(parameter_groups(spec, net))
    loop(net, optimizer, steps=2)
    assert optimizer.current_step == 2
    optimizer.current_step = 2**24
    before = net.head.bias.detach().clone()
    loop(net, optimizer, steps=1)

    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    restored = spec.build(parameter_groups(spec, net))
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    state = restored.state[net.head.bias]
    assert restored.current_step == state["step"].item() == 2**24 + 1
    assert torch.equal(state["before"], before)


def test_lion_equals_another_implementation_through_a_resume(lab):
    weights = lab.crash_and_resume(
        "optimizer=lion", "optimizer.lr=0.01", "optimizer.weight_decay=0.5"
    )
    net = Net()
    assert_same(
        weights, loop(net, pytorch_optimizer.Lion(net.parameters(), 0.01, weight_decay=0.5))
    )
