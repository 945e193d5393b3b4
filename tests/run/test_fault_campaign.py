import random

import pytest
from fault_campaign import Fault, campaign


@pytest.mark.parametrize(
    ("setup", "events"),
    [
        ("augmentation", ["nothing", "moved folder"]),
        ("loader workers", ["nothing"]),
        ("streamed table", ["nothing"]),
        ("grid", ["moved folder"]),
        ("search", ["sync"]),
        ("own module", ["nothing"]),
        ("fork", ["moved folder"]),
        ("stacked trunks", ["nothing"]),
        pytest.param("comparison", ["sync"], marks=pytest.mark.service),
        pytest.param("stacked grid", ["lost server"], marks=pytest.mark.service),
    ],
)
def test_kills_in_training_change_nothing(project, setup, events):
    draw = random.Random(setup)
    faults = [Fault(setup, "training", draw.uniform(0.2, 0.9), event) for event in events]
    assert campaign(faults) == ["in training"] * len(events)
