"""compat/lightning.py, where the tests by difference do not reach it."""

import tomllib
from pathlib import Path

import pytest
import torch

from pipeline.core.compat import lightning as compat


@pytest.mark.parametrize("name", compat.PACKAGES)
def test_each_package_is_recognised_and_its_counters_can_be_set(name):
    pl = compat.import_package(name)
    module = type("Mine", (pl.LightningModule,), {"setup": lambda self, stage: None})()
    assert (compat.package_name(module), compat.package_name(torch.nn.ReLU())) == (name, None)
    assert compat.is_instance(module, "LightningModule")
    overridden = [compat.overrides(module, hook) for hook in ("setup", "forward", "test_step")]
    assert overridden == [True, False, False]
    trainer = compat.idle_trainer(pl)
    for epoch, step in [(3, 40), (1, 7)]:
        compat.set_progress(trainer, epoch, step)
        assert (trainer.current_epoch, trainer.global_step) == (epoch, step)
    modes = [pl.utilities.CombinedLoader([[1]], mode) for mode in ("sequential", "min_size")]
    assert list(map(compat.is_sequential, modes)) == [True, False]


def test_lightning_is_held_to_the_versions_of_pytorch_lightning(cli, project, monkeypatch):
    declared = tomllib.loads((Path(__file__).parents[4] / "pyproject.toml").read_text())
    assert f"pytorch-lightning{compat.VERSIONS}" in declared["project"]["dependencies"]
    monkeypatch.setattr("lightning.__version__", "2.4.0")
    outcome = cli("train", "trainer.callbacks=[{_target_:lightning.pytorch.Callback}]")
    assert (outcome.code, "lightning 2.4.0 is installed" in outcome.err) == (2, True), outcome
    assert not list(project.rglob("result.json"))


def test_a_fused_optimizer_is_known_to_unscale_in_its_step():
    weights = [torch.nn.Parameter(torch.ones(1))]
    optimizers = [torch.optim.Adam(weights, fused=fused) for fused in (True, False)]
    assert list(map(compat.unscales_in_step, optimizers)) == [True, False]
