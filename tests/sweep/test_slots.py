from types import SimpleNamespace

import pytest

from pipeline.components.trainers.lightning.specs import Lightning
from pipeline.core.config.choices import LocalOptions
from pipeline.sweep.launchers.local import Slots


def fill(trials, cores, gpus=(), trainer=None, **options):
    slots = Slots(LocalOptions(**options), trials, cores, list(gpus))
    config, taken = SimpleNamespace(trainer=Lightning(**trainer or {})), []
    while len(taken) < trials and (slot := slots.take(config)):
        taken.append(slot)
    return slots, config, taken


@pytest.mark.parametrize(
    ("trials", "options", "trainer", "cores"),
    [
        (20, {}, {}, [1] * 8),
        (3, {}, {}, [2] * 3),
        (20, {"n_jobs": 2}, {}, [4] * 2),
        (20, {}, {"threads": 3}, [3] * 2),
        (20, {}, {"devices": 2}, [2] * 4),
        (20, {}, {"threads": 16}, [16]),
    ],
)
def test_eight_cores_are_shared_out(trials, options, trainer, cores):
    assert [slot.cores for slot in fill(trials, 8, trainer=trainer, **options)[2]] == cores


@pytest.mark.parametrize(
    ("options", "trainer", "gpus"),
    [
        ({}, {}, ["4", "5", "6", "7"]),
        ({"trials_per_gpu": 2}, {}, ["4", "5", "6", "7"] * 2),
        ({}, {"devices": 2}, ["45", "67"]),
        ({}, {"devices": [1]}, ["5"]),
        ({}, {"accelerator": "cpu"}, [""] * 8),
    ],
)
def test_four_gpus_are_shared_out(options, trainer, gpus):
    taken = fill(20, 8, "4567", trainer, **options)[2]
    assert ["".join(slot.gpus) for slot in taken] == gpus


def test_the_next_trial_gets_the_gpu_that_came_free():
    slots, config, taken = fill(20, 8, "012")
    assert not slots.has_room(config)
    slots.release(taken[1])
    assert slots.take(config).gpus == ("1",)
