"""Which device a rank takes, beside four stand-in GPUs."""

import pytest
from torch import nn

from pipeline.components.models.build import load_data, with_frozen_features
from pipeline.core.config.compose import Composer

SECOND_RANK = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}
ON_A_SECOND_NODE = {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("overrides", "environment", "device"),
    [
        ([], {}, "cuda"),
        (["trainer.devices=[2,3]"], {}, "cuda:2"),
        (["trainer.devices=[2,3]"], SECOND_RANK, "cuda:3"),
        (["trainer.devices=[2]"], SECOND_RANK, "cuda:2"),
        (["trainer.devices=2"], SECOND_RANK, "cuda:1"),
        (["trainer.devices=2", "trainer.num_nodes=2"], ON_A_SECOND_NODE, "cuda:1"),
        (["trainer.devices=2", "trainer.strategy=fsdp"], SECOND_RANK, "cpu"),
        (["trainer.devices=2", "trainer.accelerator=cpu"], SECOND_RANK, "cpu"),
    ],
)
def test_frozen_features_are_computed_on_the_ranks_own_device(
    project, monkeypatch, overrides, environment, device
):
    config, model, moves = Composer().config(overrides), nn.Module(), []
    data = load_data(config)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(type(config.model), "frozen_features", lambda *_: id)
    monkeypatch.setattr("pipeline.components.models.build.FeatureSplit", lambda *_: None)
    monkeypatch.setattr(model, "to", lambda device: moves.append(device) or model)
    with_frozen_features(config, data, model)
    assert moves == [device]
