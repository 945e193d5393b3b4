import random
from datetime import datetime

import cloudpickle
import pytest
import yaml
from hydra.types import RunMode
from omegaconf import OmegaConf
from repository import ROOT

from pipeline.core.compat.hydra import ConfigLoaderImpl, Loader
from pipeline.core.config.choices import PRIMARY_CONFIG
from pipeline.core.config.compose import Composer
from pipeline.core.config.overrides import apply_overrides
from pipeline.core.config.validate import validate

REPOSITORY = ROOT


def config(*overrides):
    return Composer().config(overrides)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def test_the_defaults(project):
    default = config()
    assert [default.data.name, default.model.name] == ["digits", "mlp"]
    assert [default.optimizer.name, default.scheduler.name] == ["adamw", "constant"]
    assert list(default.monitor) == ["progress", "early_stopping"]
    assert list(default.eval) == ["validation", "test"]
    assert list(default.exporter) == ["torch", "onnx", "mlflow"]
    assert (default.trainer.epoch_limit, default.data.batch_size) == (100, 128)
    assert (default.data.validation, default.data.test) == (0.1, 0.1)
    assert default.monitor["early_stopping"].patience == 10
    assert (default.objective, default.export_name) == ("validation/loss", "final")


@pytest.mark.parametrize(
    ("override", "monitors"),
    [
        ("monitor=[]", []),
        ("monitor=phase", ["phase"]),
        ("monitor=[phase,progress]", ["phase", "progress"]),
        ("+monitor=phase", ["progress", "early_stopping", "phase"]),
        ("~monitor.early_stopping", ["progress"]),
        ("+monitor=progress", ["progress", "early_stopping"]),
        ("+monitor=summaries monitor=[phase]", ["phase", "summaries"]),
        ("+monitor=phase +monitor=summaries", ["progress", "early_stopping", "phase", "summaries"]),
    ],
)
def test_lists_work_alike_in_a_new_run_and_on_a_stored_one(project, override, monitors):
    assert list(config(*override.split()).monitor) == monitors
    changed = apply_overrides(config().as_dict(), override.split())
    assert list(validate(changed).monitor) == monitors


@pytest.mark.parametrize(
    "path", ["données 1.csv", "my data (2).csv", "a=b.csv", "12.csv", "x#1.csv", "it's.csv"]
)
def test_paths_need_no_quotes(project, path):
    assert config("data=table", f"data.path={path}", "data.target=y").data.path == path


def test_a_named_eval_spec(project):
    assert config("+eval.shifted.path=s.npz").eval["shifted"].path == "s.npz"


def test_the_project_overlays_the_defaults(project):
    write(project / "conf/config.yaml", "defaults: [{override optimizer: sgd}]\nseed: 7")
    write(project / "conf/optimizer/sgd.yaml", "lr: 0.5")
    overlaid = config()
    assert (overlaid.seed, overlaid.optimizer.name, overlaid.optimizer.lr) == (7, "sgd", 0.5)
    assert config("seed=0", "optimizer=adam").optimizer.name == "adam"


def test_a_second_composition_sees_each_change_of_the_project(project):
    plugin = """import pipeline
from pipeline.components.models.specs import MLP
class Mine(MLP):
    hidden: list[int] = [%d]
@pipeline.hookimpl
def pipeline_components():
    return {"mine": Mine}
"""
    default = config().optimizer.lr
    for width, rate in [(3, 0.5), (4, 0.25)]:
        write(project / "plugins/mine.py", plugin % width)
        assert config("model=mine").model.hidden == [width]
        write(project / "conf/optimizer/adamw.yaml", f"lr: {rate}")
        assert config().optimizer.lr == rate
        (project / "conf/optimizer/adamw.yaml").unlink()
        assert config().optimizer.lr == default


def test_compositions_share_no_value_folder_or_time(project, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(2099, 1, 2)

    first = Composer().compose(["optimizer.lr=0.7", "+model.extra=1"])
    first.model.hidden.append(5)
    monkeypatch.setattr("hydra.core.utils.datetime", Later)
    second = Composer().compose(["tracking.run_name=${now:%Y-%m-%d}"])
    assert second.tracking.run_name == "2099-01-02"
    assert (second.optimizer.lr, second.model.hidden) == (0.001, [128, 128])
    assert "extra" not in second.model
    assert first.hydra.run.dir != second.hydra.run.dir == second.hydra.sweep.dir
    assert OmegaConf.is_struct(second)


def test_a_saved_loader_holds_no_config_of_the_users(project):
    write(project / "conf/config.yaml", "tracking: {tags: {word: made-up-phrase}}")
    composer = Composer()
    assert composer.config([]).tracking.tags == {"word": "made-up-phrase"}
    assert b"made-up-phrase" not in cloudpickle.dumps(composer.loader)


def test_a_choice_follows_its_variable(project, monkeypatch):
    for name in ("sgd", "adam"):
        monkeypatch.setenv("OPTIMIZER", name)
        assert config("optimizer=${oc.env:OPTIMIZER}").optimizer.name == name


def test_remembered_compositions_equal_hydras_own(project, monkeypatch):
    write(project / "experiments/mine.yaml", "defaults: [{override /model: linear}]\nseed: 3")
    choices = ["optimizer=sgd", "experiment=mine", "monitor=[]"]
    values = ["optimizer.lr=0.3", "+mine=1", "~tracking.tags", "hydra.sweep.subdir=x", "seed=5"]
    merge = ConfigLoaderImpl._compose_config_from_defaults_list
    draw = random.Random(0)
    for _ in range(6):
        overrides = draw.sample(choices, draw.randint(0, 2)) + draw.sample(values, 3)
        draw.shuffle(overrides)
        arguments = (
            PRIMARY_CONFIG,
            [*overrides, "hydra.run.dir=a", "hydra.sweep.dir=b"],
            RunMode.RUN,
        )
        loader = Composer().loader
        first, again = (loader.load_configuration(*arguments) for _ in range(2))
        with monkeypatch.context() as patch:
            patch.setattr(Loader, "_merged", lambda self, files, _, repo: merge(self, files, repo))
            expected = ConfigLoaderImpl.load_configuration(loader, *arguments)
        assert OmegaConf.to_yaml(first) == OmegaConf.to_yaml(again) == OmegaConf.to_yaml(expected)


def test_a_recipes_preset_does_not_leak_into_another_optimizer(project):
    write(project / "conf/optimizer/tuned.yaml", "defaults: [adamw]\nlr: 0.123")
    write(project / "experiments/mine.yaml", "defaults: [{override /optimizer: tuned}]\nseed: 3")
    tuned, other = config("experiment=mine"), config("experiment=mine", "optimizer=sgd")
    assert (tuned.seed, tuned.optimizer.name, tuned.optimizer.lr) == (3, "adamw", 0.123)
    assert (other.seed, other.optimizer) == (3, config("optimizer=sgd").optimizer)


@pytest.mark.parametrize(
    "text",
    [
        "optimizer:\n  lr: 1e-2\n",
        "\ufeffoptimizer:\r\n  lr: 0.01\r\n\r\n",
        "# @package _global_\n---\noptimizer: {lr: '0.01'}",
    ],
)
def test_a_recipe_as_people_save_it(project, text):
    write(project / "experiments/mine.yaml", text)
    assert config("experiment=mine").optimizer.lr == 0.01


def test_config_dir_comes_before_conf(cli, project):
    write(project / "conf/model/wide.yaml", "defaults: [mlp]\nhidden: [1]")
    write(project / "other/model/wide.yaml", "defaults: [mlp]\nhidden: [2]")
    shown = cli("train", "--config-dir", "other", "model=wide", "--cfg", "job").out
    assert yaml.safe_load(shown)["model"]["hidden"] == [2]


def test_a_stored_config_reads_back_the_same(project):
    original = config("optimizer=custom", "optimizer._target_=torch.optim.SGD", "+optimizer.a=[1]")
    assert validate(yaml.safe_load(yaml.safe_dump(original.as_dict()))).as_dict() == (
        original.as_dict()
    )


@pytest.mark.parametrize("recipe", sorted(p.stem for p in REPOSITORY.glob("experiments/*.yaml")))
def test_each_shipped_recipe_composes(cli, monkeypatch, recipe):
    monkeypatch.chdir(REPOSITORY)
    outcome = cli("train", f"experiment={recipe}", "--cfg", "job")
    assert (outcome.code, outcome.err) == (0, "")


def test_a_trainer_key_may_have_a_needless_plus(project):
    assert config("+trainer.accumulate_grad_batches=2").trainer.accumulate_grad_batches == 2
