"""Recipes with `hydra` keys of their own, and structured configs, alone and in sweeps."""

from pathlib import Path

import pytest
import yaml
from hydra.core.config_store import ConfigStore

import pipeline
from pipeline.core.config.choices import preserve_hydra_state
from pipeline.core.config.compose import Composer
from pipeline.store.lineage import SweepPins
from pipeline.sweep import start

CONFIGS = """
from dataclasses import dataclass, field
from hydra.core.config_store import ConfigStore

@dataclass
class Rms:
    _target_: str = "torch.optim.RMSprop"
    lr: float = 0.003

@dataclass
class Fast:
    lr: float = 0.25

@dataclass
class Recipe:
    defaults: list = field(default_factory=lambda: [{"override /optimizer": "rms"}])
    seed: int = 7

@dataclass
class Primary:
    defaults: list = field(default_factory=lambda: [{"optimizer": "rms"}, "_self_"])
    seed: int = 9

store = ConfigStore.instance()
store.store("rms", Rms, group="optimizer")
store.store("adamw", Rms, group="optimizer")
store.store("sgd", Fast, group="optimizer")
store.store("typed", Recipe, group="experiment")
store.store("primary", Primary)
"""


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else yaml.safe_dump(content))


def with_space(params, **settings):
    return {"hydra": {"sweeper": {"params": params, **settings}}}


@pytest.fixture
def planned(project, monkeypatch):
    """Returns the points of a sweep, and trains none."""

    def plan(*overrides):
        points = []
        monkeypatch.setattr(start, "show_outcome", lambda *_: None)
        monkeypatch.setattr(start.Driver, "run", lambda _, grid, __: points.extend(grid.trials))
        start.run_sweep(Composer(), overrides)
        return [" ".join(sorted(trial.overrides)) for trial in points]

    return plan


def test_each_recipe_is_swept_over_its_own_space(planned, monkeypatch):
    write("experiments/a.yaml", with_space({"optimizer.lr": "0.1,0.2"}))
    write("experiments/b.yaml", with_space({"seed": "1,2"}) | {"model": {"dropout": 0.1}})
    write("experiments/c.yaml", {"seed": 3})
    a = ["experiment=a optimizer.lr=0.1", "experiment=a optimizer.lr=0.2"]
    b = ["experiment=b seed=1", "experiment=b seed=2"]
    assert planned("experiment=c,a,b") == ["experiment=c", *a, *b]
    assert planned("experiment=a,b", "seed=5") == [
        *(f"{p} seed=5" for p in a),
        "experiment=b seed=5",
    ]

    monkeypatch.setattr(start, "pins_of", lambda *_: SweepPins(split_version=1))
    assert sorted(planned("experiment=a,b")) == [*a, *(point.replace("=a", "=b") for point in a)]


def test_a_preset_of_any_group_brings_its_space(planned):
    for name, values in [("few", "1"), ("more", "2,3")]:
        content = yaml.safe_dump(with_space({"seed": values}))
        write(f"conf/seeds/{name}.yaml", f"# @package _global_\n{content}")
    expected = ["+seeds=few seed=1", "+seeds=more seed=2", "+seeds=more seed=3"]
    assert planned("+seeds=few,more") == expected


def test_recipes_that_cannot_share_a_sweeper_are_refused(cli, planned):
    search = {"defaults": [{"override /hydra/sweeper": "search"}]}
    write("experiments/a.yaml", search | with_space({"optimizer.lr": "interval(0.1,0.2)"}))
    write("experiments/b.yaml", search | with_space({"optimizer.lr": "interval(0.3,0.4)"}))
    write("experiments/c.yaml", {"seed": 3})
    for recipes, key in [("a,b", "hydra.sweeper.params"), ("c,a", "hydra/sweeper")]:
        done = cli("train", "-m", f"experiment={recipes}")
        assert (done.code, f"differ in {key}," in done.err) == (2, True), done
    assert planned("experiment=a,b", "optimizer.lr=interval(0.1,0.4)") == []


def test_hydras_resolvers_work_in_a_recipes_hydra_keys(cli, sweep):
    write(
        "notes.py",
        "from hydra.experimental.callback import Callback\n"
        "class Note(Callback):\n"
        "    def __init__(self, name):\n"
        "        open(name, 'w').close()\n",
    )
    hydra = {
        "run": {"dir": "${folder}/alone"},
        "sweep": {"dir": "${folder}/many", "subdir": "${hydra:job.num}-${python_version:major}"},
        "sweeper": {"max_batch_size": "${hydra:launcher.n_jobs}"},
        "launcher": {"n_jobs": 1},
        "callbacks": {"note": {"_target_": "notes.Note", "name": "${hydra:job.name}.txt"}},
    }
    folder = "${hydra:runtime.cwd}/${hydra:runtime.choices.experiment}"
    write("experiments/mine.yaml", {"folder": folder, "hydra": hydra})
    for flags, run in [([], "mine/alone"), (["-m"], "mine/many/0-3")]:
        done = cli("train", *flags, "experiment=mine", *sweep.quick)
        assert done.code == 0, done
        assert Path(run, "result.json").is_file()
        Path("train.txt").unlink()


@pytest.fixture
def store(project):
    with preserve_hydra_state():
        yield ConfigStore.instance()


def test_a_structured_config_means_what_its_yaml_would(store):
    write("conf/optimizer/same.yaml", {"_target_": "torch.optim.RMSprop", "lr": 0.003})
    expected = Composer().config(["optimizer=same"]).optimizer
    write("plugins/configs.py", CONFIGS)
    for _ in range(2):  # The plugin is imported only once.
        with preserve_hydra_state():
            composer = Composer()
            for choice in ["optimizer=rms", "optimizer=adamw", "experiment=typed"]:
                assert composer.config([choice]).optimizer == expected
            assert composer.config(["experiment=typed"]).seed == 7
            changed = composer.config(["optimizer=sgd"]).optimizer
            assert (changed.name, changed.lr) == ("sgd", 0.25)
            primary = Composer(config_name="primary").config([])
            assert (primary.seed, primary.optimizer) == (9, expected)


@pytest.mark.slow
def test_a_notebooks_structured_config_reaches_its_sweep(store, sweep):
    store.store("rms", {"_target_": "torch.optim.RMSprop", "lr": 0.003}, group="optimizer")
    pipeline.multirun(["optimizer=rms", "hydra.sweep.dir=sweep", *sweep.quick])
    stored = yaml.safe_load((sweep.path / "0/config.yaml").read_text())["optimizer"]
    assert (stored["_target_"], stored["lr"]) == ("torch.optim.RMSprop", 0.003)
