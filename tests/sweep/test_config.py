"""A trial means what the same run means alone, today and under later releases."""

import random

import pytest
import yaml
from hydra.types import RunMode

from pipeline.core.config.compose import Composer
from pipeline.core.config.stored import to_stored
from pipeline.sweep.folder import JobMaker

MODULE = """
import pytorch_lightning, torch

class Net(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)
"""
OWN = "model:\n  _target_: own.Net\ndefaults:\n  - override /model: custom\n"


@pytest.fixture
def recipes(project):
    (project / "own.py").write_text(MODULE)
    (project / "experiments").mkdir()
    (project / "experiments/own.yaml").write_text(OWN)
    (project / "experiments/picks.yaml").write_text(OWN + "  - override /optimizer: adamw\n")
    (project / "experiments/wide.yaml").write_text("model: {hidden: [9]}\noptimizer: {lr: 0.2}")
    (project / "conf/optimizer").mkdir(parents=True)
    (project / "conf/optimizer/slow.yaml").write_text("defaults: [sgd]\nlr: 0.001")


def test_a_trials_config_is_that_of_the_same_run_alone(recipes):
    composer, draw = Composer(), random.Random(0)
    maker = JobMaker(composer, composer.compose([], RunMode.MULTIRUN))
    groups = [[], ["experiment=own"], ["experiment=picks"], ["experiment=wide", "optimizer=slow"]]
    values = ["seed=3", "optimizer.lr=0.5", "~monitor.early_stopping", "+tracking.tags.a=b"]
    values += ["export_name=s${seed}", "trainer.max_steps=7", "data.batch_size=5"]
    draw.shuffle(values)
    for number, group in enumerate(groups):
        point = [*group, *values[number::3]]
        trial, alone = maker.job(point, number).config, composer.config(point)
        assert to_stored(trial) == to_stored(alone), point


def test_the_optimizer_that_a_recipe_picks_trains_the_trial(cli, sweep, recipes):
    quick = ["trainer.max_steps=3", "exporter=[]"]
    assert cli("train", "-m", "hydra.sweep.dir=sweep", "experiment=own,picks", *quick).code == 0
    stored = [yaml.safe_load((sweep.path / f"{n}/config.yaml").read_text()) for n in (0, 1)]
    assert [config["optimizer"]["name"] for config in stored] == ["from_model", "adamw"]
    assert cli("train", "experiment=picks", *quick, "hydra.run.dir=alone").code == 0
    sweep.assert_equal(1, "alone")
    assert "edited" not in cli("resume", "sweep").err


def test_a_later_release_may_add_a_key_but_not_decide_other_groups(cli, sweep, project):
    assert cli(*sweep.command("seed=0")).code == 0
    plugin = project / "plugins/trap.py"
    plugin.write_text(
        plugin.read_text().replace("    at: int = 5", "    at: int = 5\n    new: int = 1")
    )
    assert cli("resume", "sweep", "--changed-code").code == 0
    done = cli(*sweep.command("seed=0,1"))
    assert (done.code, "edited" in done.err) == (0, False)
    assert (sweep.starts(0), sweep.starts(1)) == ([0], [0])

    stored = yaml.safe_load((path := sweep.path / "0/config.yaml").read_text())
    stored["optimizer"]["groups"] = [{"match": "*.bias", "lr": 0.1}]
    path.write_text(yaml.safe_dump(stored))
    refused = cli(*sweep.command("seed=0,1,2"))
    assert (refused.code, "(optimizer.groups" in refused.err) == (2, True)


def test_a_sweep_around_a_stored_run_keeps_its_settings_and_resumes(cli, sweep):
    assert cli("train", *sweep.quick, "model.dropout=0.3", "hydra.run.dir=first").code == 0
    assert cli("rerun", "first", "-m", "seed=1,0", "hydra.sweep.dir=sweep").code == 0
    sweep.assert_equal(1, "first")
    assert sweep.summary["reproduce"].startswith("pipeline train --config-dir first seed=")
    done = cli("resume", "sweep", "seed=0,1,2")
    assert (done.code, done.err, sweep.statuses) == (0, "", ["finished"] * 3)
