import random

import pytest
from fault_campaign import Fault, campaign
from fault_setups import SETUPS
from processes import NO_CHARTS

pytestmark = pytest.mark.tracked
# The benchmark's commands, with fewer steps and a smaller network.
SHORTER = {
    "max_steps=120": "max_steps=30",
    "every_n_steps=17": "every_n_steps=4",
    "max_steps=70": "max_steps=14",
    "every_n_steps=13": "every_n_steps=4",
    "max_steps=20,40,80": "max_steps=10,20",
    "keep_steps=[40]": "keep_steps=[4]",
    "--at 52": "--at 7",
    "data.count=800": "data.count=200",
    "exporter=[]": "exporter=[] baseline=none",
}


def shortened(command):
    for old, new in SHORTER.items():
        command = command.replace(old, new)
    return command


@pytest.mark.parametrize(
    ("setup", "event"),
    [
        ("loader workers", "nothing"),
        ("own module", "nothing"),
        ("fork", "moved folder"),
        ("stacked trunks", "sync"),
        pytest.param("comparison", "sync", marks=pytest.mark.service),
        pytest.param("stacked grid", "lost server", marks=pytest.mark.service),
    ],
)
def test_kills_in_training_change_nothing(project, monkeypatch, setup, event):
    usual = SETUPS[setup]
    short = usual._replace(command=shortened(usual.command), parent=shortened(usual.parent))
    monkeypatch.setitem(SETUPS, setup, short)
    monkeypatch.setenv(NO_CHARTS, "1")
    moment = random.Random(setup).uniform(0.4, 0.9)
    assert campaign([Fault(setup, "training", moment, event)]) == ["in training"]
