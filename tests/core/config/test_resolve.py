"""A config means the same alone, as a trial, once stored, and as the start of a rerun."""

import json
import random
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import OmegaConf

from pipeline import UserError
from pipeline.core.config.compose import Composer, TrialComposer, resolve
from pipeline.core.config.stored import differences, from_stored, to_stored
from pipeline.core.plugin.custom import call, locate
from pipeline.store.result import Result

pytestmark = pytest.mark.usefixtures("project")

CLASSES = """
class Thing:
    def __init__(self, name=None, loss=None, sizes=None, make=None, token=None, batch_size=7):
        self.name, self.loss, self.sizes, self.make = name, loss, sizes, make
"""
PRESET = """
_target_: things.Thing
name: resnet
loss: {_target_: fractions.Fraction, numerator: 1, denominator: 3}
sizes: {inner: [1, 2]}
make: {_target_: builtins.int, _partial_: true, base: 2}
"""
CUSTOM = ["model=custom", "model._target_=things.Thing"]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def config(*overrides):
    return Composer().config(overrides)


def stored_text(config):
    return yaml.safe_dump(to_stored(config), sort_keys=False)


def reopened(config, *overrides, folder="moved", **options):
    start = Result(project=".", split_version=2)
    stored = yaml.safe_load(stored_text(config))
    return from_stored(stored, Path(folder).absolute(), start, overrides, **options)


def rerun(config, *overrides):
    write("old/config.yaml", stored_text(config))
    write("old/result.json", json.dumps({"overrides": [], "project": "."}))
    return Composer("old").config(overrides)


def test_a_trials_config_equals_that_of_the_same_run_made_alone():
    write("conf/config.yaml", "trainer: {max_epochs: 7}")
    write("conf/optimizer/tuned.yaml", "defaults: [sgd]\nlr: 0.5")
    write("conf/model/mine.yaml", PRESET)
    write("experiments/plain.yaml", "defaults: [{override /optimizer: adamw}]")
    write("experiments/linked.yaml", "tracking: {tags: {rate: 'r${optimizer.lr}'}}")
    slots = [
        ["experiment=plain", "experiment=linked"],
        ["optimizer=tuned", "optimizer=adam"],
        ["model=mine", "model=linear"],
        ["optimizer.lr=0.001", "optimizer.lr=0.3"],
        ["seed=1", "+tracking.tags.home=${oc.env:PATH}"],
        ["+monitor=phase", "~monitor.early_stopping"],
    ]
    composer, draw = Composer(), random.Random(0)
    trials = TrialComposer(composer.loader, composer.compose([], RunMode.MULTIRUN))
    # Each value comes once, with others at random, and the last point finds a base that is kept.
    columns = [draw.sample([*slot, None], 3) for slot in slots]
    points = [list(filter(None, point)) for point in zip(*columns, strict=True)]
    points.append([*(text for text in points[0] if "." not in text.split("=")[0]), "seed=2"])
    for number, point in enumerate(points):
        alone = composer.config(point)
        assert resolve(trials.compose(point, number)) == alone, point
        assert reopened(alone).as_dict() == alone.as_dict()
        assert reopened(alone).origin == alone.origin
        assert differences(to_stored(alone), alone) == []


def test_a_recipe_that_picks_the_default_optimizer_has_picked_it():
    write("experiments/plain.yaml", "defaults: [{override /optimizer: adamw}]")
    assert not config().picked("optimizer")
    assert reopened(config("experiment=plain")).picked("optimizer")


def test_a_key_that_a_later_release_adds_is_no_difference():
    stored = to_stored(config("optimizer.lr=0.1"))
    del stored["baseline"], stored["model"]["dropout"], stored["tracking"]["system_metrics"]
    assert differences(stored, config("optimizer.lr=0.1")) == []
    assert differences(stored, config("optimizer.lr=0.1", "model.dropout=0.5")) == [
        {"key": "model.dropout", "old": None, "new": 0.5}
    ]


@pytest.mark.parametrize("name", ["mine", "cnn"])
def test_a_preset_with_a_target_builds_what_hydra_would(name):
    write("things.py", CLASSES)
    write(f"conf/model/{name}.yaml", PRESET)
    spec = reopened(config(f"model={name}", "model.loss.denominator=5")).model
    assert (spec.name, spec.loss) == ("custom", None)
    ours = call(locate(spec.import_path, "model"), "model", spec.arguments)
    theirs = instantiate(OmegaConf.create(PRESET), loss={"denominator": 5})
    assert (ours.name, ours.loss, ours.make("11")) == (theirs.name, theirs.loss, theirs.make("11"))
    assert (ours.sizes.inner, type(ours.sizes)) == (theirs.sizes.inner, type(theirs.sizes))


def test_a_preset_keeps_its_class_batch_size_unless_one_is_given():
    write("conf/data/mine.yaml", "_target_: things.Thing")
    assert config("data=mine").data.keeps_class_default("batch_size")
    assert not config("data=mine", "data.batch_size=128").data.keeps_class_default("batch_size")


def test_a_primary_config_that_was_written_for_hydra():
    write("configs/model/mine.yaml", PRESET)
    write("configs/paths/default.yaml", "out: ${hydra:runtime.output_dir}\nnote: ${oc.env:UNSET}")
    write("configs/trainer/cpu.yaml", "_target_: lightning.pytorch.Trainer\nmax_epochs: 3")
    write(
        "configs/train.yaml",
        "defaults: [_self_, {model: mine}, {trainer: cpu}, {paths: default}, {experiment: null},"
        " {callbacks: some}, {logger: null}, {debug: null}, {optional local: default},"
        " {hydra: default}]\nseed: null\n"
        "tracking: {tags: {where: '${paths.out}/logs'}}",
    )
    write("configs/callbacks/some.yaml", "a: {_target_: things.Thing}")
    write("configs/hydra/default.yaml", "run: {dir: here}")
    write("configs/outer.yaml", "defaults: [train, _self_]")
    found = Composer("configs", "outer").config([])
    assert (found.seed, found.trainer.callbacks) == (0, {"a": {"_target_": "things.Thing"}})
    assert (found.model.import_path, found.trainer.max_epochs) == ("things.Thing", 3)
    assert found.tracking.tags["where"] == f"{Path.cwd()}/here/logs"
    assert reopened(found).tracking.tags["where"] == f"{Path.cwd()}/moved/logs"


def test_a_trials_output_dir_is_its_own_folder():
    composer = Composer()
    master = composer.compose(["hydra.sweep.dir=grid"], RunMode.MULTIRUN)
    trials = TrialComposer(composer.loader, master)
    for number in (0, 1):
        trial = resolve(trials.compose(["+tracking.tags.a=${hydra:runtime.output_dir}"], number))
        assert trial.tracking.tags["a"] == f"{Path.cwd()}/grid/{number}"


def test_a_top_level_key_that_nothing_interpolates_is_refused():
    assert config("+width=5", "model.hidden=[${width}]").model.hidden == [5]
    with pytest.raises(UserError, match=r"optimiser: unknown key.*'optimizer'"):
        config("+optimiser={lr: 1, twice: '${optimiser.lr}'}")


@pytest.mark.parametrize(
    "overrides",
    [
        ["+model.token=${oc.env:TOKEN}"],
        ["+model.token='https://me:${oc.env:TOKEN}@host/a?token=${oc.env:TOKEN}'"],
        ["+keys={a: '${oc.env:TOKEN,none}'}", "+model.token=${keys}"],
        ["+model.token=${oc.decode:${oc.env:TOKEN}}"],
        ["+model.token=\"${oc.env:'TOKEN'}\""],
        ["+model.token='${oc.env:${oc.env:WHICH}}'"],
        ["+start=TOK", "+model.token='${oc.env:${start}EN}'"],
        ["+model.token='${oc.env:UNSET,${oc.env:TOKEN}}'"],
        [
            "+model.token={a: ['${oc.env:TOKEN}']}",
            "+tracking.tags={mlflow.user: '${oc.env:TOKEN}'}",
        ],
    ],
)
def test_text_from_the_environment_is_stored_as_its_reference(monkeypatch, overrides):
    monkeypatch.setenv("TOKEN", "first-secret")
    monkeypatch.setenv("WHICH", "TOKEN")
    first = config(*CUSTOM, *overrides)
    assert "first-secret" in str(first.model.arguments)
    assert "first-secret" not in stored_text(first) + first.hide("It is afirst-secrets.")
    assert reopened(first).as_dict() == first.as_dict()
    monkeypatch.setenv("TOKEN", "second-secret")
    assert str(reopened(first).as_dict()) == str(first.as_dict()).replace("first-", "second-")
    monkeypatch.delenv("TOKEN")
    with pytest.raises(UserError, match="environment variable TOKEN"):
        reopened(first)
    assert reopened(first, lenient=True).data.name == "digits"


def test_a_rerun_fills_in_each_form_of_stored_reference(monkeypatch):
    monkeypatch.setenv("TOKEN", "first-secret")
    texts = ["'${oc.env:TOKEN}'", "'https://me:${oc.env:TOKEN}@host/a?token=${oc.env:TOKEN}'"]
    tags = "+tracking.tags={mlflow.user: '${oc.env:TOKEN}'}"
    first = config(*CUSTOM, f"+model.plain={texts[0]}", f"+model.token={{a: [{texts[1]}]}}", tags)
    assert rerun(first).as_dict() == first.as_dict()


def test_a_secret_is_hidden_however_an_error_quotes_it(monkeypatch):
    monkeypatch.setenv("TOKEN", secret := 'a\\b/c é"d')
    hide = config(*CUSTOM, "+model.token=${oc.env:TOKEN}").hide
    for text in (secret, repr(secret), json.dumps(secret), quote(secret, safe="")):
        assert hide(text).strip("'\"") == "${oc.env:TOKEN}"


def test_a_part_of_a_variable_is_stored_with_a_warning(monkeypatch, capsys):
    monkeypatch.setenv("OPTIONS", "{key:hush,n:3}")
    first = config(*CUSTOM, "+model.token='${oc.decode:${oc.env:OPTIONS}}'")
    assert reopened(first).model.arguments == {"token": {"key": "hush", "n": 3}}
    assert capsys.readouterr().err.startswith("warning: model.token.key is only a part of")


def test_a_changed_variable_is_refused_and_a_number_from_one_is_kept(monkeypatch):
    monkeypatch.setenv("RATE", "0.25")
    monkeypatch.setenv("KIND", "wide")
    first = config(*CUSTOM, "optimizer.lr=${oc.env:RATE}", "+model.kind=${oc.env:KIND}")
    stored = to_stored(first)
    monkeypatch.setenv("RATE", "0.5")
    monkeypatch.setenv("KIND", "narrow")
    later = from_stored(stored, Path.cwd(), Result(project=".", split_version=2))
    with pytest.raises(UserError, match=r"model\.kind is read from KIND.*PIPELINE_RENEWED=KIND"):
        differences(stored, later)
    monkeypatch.setenv("PIPELINE_RENEWED", "OTHER,KIND")
    assert (later.optimizer.lr, differences(stored, later)) == (0.25, [])


def test_a_value_that_the_run_uses_is_never_changed():
    texts = [
        "abfss://sales@account/a.csv",
        "ssh://git@host/x",
        "s3://b/me@x.y",
        "hdfs://host:9000/me@x",
        r"\${oc.env:PATH}",
    ]
    first = config(*CUSTOM, *(f"+model.a{n}='{text}'" for n, text in enumerate(texts)))
    expected = {f"a{n}": text.lstrip("\\") for n, text in enumerate(texts)}
    assert reopened(first).model.arguments == rerun(first).model.arguments == expected


@pytest.mark.parametrize(
    "url",
    [
        "ftp://me:hush@host/a",
        "https://hush@host",
        "s3://b?token=hush",
        "postgresql://me:a/hush@host/db",
    ],
)
def test_a_typed_password_is_not_stored_and_is_asked_for_again(url):
    first = config(*CUSTOM, f"+model.token='{url}'")
    assert "hush" not in stored_text(first)
    with pytest.raises(UserError, match=r"Give it again as model\.token="):
        reopened(first)
    again = reopened(first, f"model.token='{url}'")
    assert (again.model.arguments, differences(to_stored(first), again)) == ({"token": url}, [])


def test_a_rerun_starts_from_the_stored_config_alone():
    first = config("optimizer=sgd", "optimizer.lr=0.5", "+monitor=phase", "+eval.b.path=b.npz")
    write("conf/config.yaml", "seed: 9")
    write("conf/optimizer/sgd.yaml", "momentum: 0")
    write("conf/model/mlp.yaml", "dropout: 0.5")  # The run had this key at its default.
    assert rerun(first).as_dict() == first.as_dict()
    assert rerun(first, "optimizer.lr=0.1").optimizer.lr == 0.1
    other = rerun(first, "optimizer=adam", "+monitor=summaries")
    assert other.optimizer.lr == 0.001
    assert list(other.monitor) == [*first.monitor, "summaries"]


def test_a_specs_suggestions_give_way_to_the_user():
    write(
        "plugins/tuned.py",
        """
from pipeline import ModelSpec, hookimpl

class Tuned(ModelSpec):
    def build(self, context): ...
    def suggest(self, config):
        return {"scheduler": "linear", "optimizer": "adamw", "optimizer.lr": 0.02}

@hookimpl
def pipeline_components():
    return {"tuned": Tuned}
""",
    )
    found = config("model=tuned")
    assert (found.scheduler.name, found.optimizer.lr) == ("linear", 0.02)
    assert config("model=tuned", "optimizer.lr=0.001").optimizer.lr == 0.001
    assert config("model=tuned", "scheduler=constant").scheduler.name == "constant"
    assert config("model=tuned", "optimizer=sgd").optimizer == config("optimizer=sgd").optimizer
