"""Which trainer a sweep takes when the user names none."""

import json
import shlex
from pathlib import Path

import pytest
from hydra.types import RunMode

from pipeline.core.config.compose import Composer
from pipeline.store.folder import RunFolder
from pipeline.sweep import dry_run
from pipeline.sweep.folder import JobMaker
from pipeline.sweep.search import Search

LIGHTNING, BATCHED, ALONE = ("lightning", None, 1), ("stacked", None, 16), ("stacked", False, 1)
OWN = "model=custom model._target_=torch.nn.Linear"
FILES = {
    "experiments/short.yaml": "trainer: {max_steps: 3}",
    "experiments/named.yaml": "defaults: [{override /trainer: lightning}]",
    "experiments/exact.yaml": "trainer: {precision: 32-true}",
}
HOOKING = """
from pipeline import Monitor, MonitorSpec, hookimpl

class Hooking(MonitorSpec):
    def build(self, context):
        context.model.register_forward_hook(lambda *_: context.log({"called": 1}))
        return Monitor()

@hookimpl
def pipeline_components():
    return {"hooking": Hooking}
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def new_maker(*points):
    composer = Composer()
    maker = JobMaker(composer, composer.compose([], RunMode.MULTIRUN))
    maker.choose_trainer([point.split() for point in points])
    return maker


def trainer_of(maker, point):
    trainer = maker.job(point.split()).config.trainer
    return trainer.name, getattr(trainer, "batched", None), trainer.stack_size


def stored_trainers(sweep):
    folders = (RunFolder(sweep.path / trial["folder"]) for trial in sweep.summary["trials"])
    return [folder.read_settings()["trainer"]["name"] for folder in folders]


SWEEPS = [
    {"seed=1 trainer.gradient_clip_val=1": BATCHED, "experiment=short": BATCHED},
    {"model.hidden=[8]": BATCHED, "model.hidden=[1024]": ALONE, "model=cnn": ALONE},
    {"+monitor=time_limit": ALONE, "+monitor=summaries": BATCHED},
    {"model.loss=torch.nn.L1Loss": BATCHED, "model.loss=mine.Loss": ALONE},
    {"trainer=lightning": LIGHTNING},
    {"experiment=short": LIGHTNING, "experiment=named": LIGHTNING},
    {"experiment=exact": LIGHTNING},
    {"trainer.devices=2": LIGHTNING},
    {"trainer.precision=32": LIGHTNING, "trainer.precision=bf16": LIGHTNING},
    {"model=mlp": LIGHTNING, OWN: LIGHTNING},
    {"data=custom data._target_=mine.rows": LIGHTNING},
]


def test_declarations_decide_for_the_whole_sweep(project):
    write(FILES)
    for expected in SWEEPS:
        maker = new_maker(*expected)
        assert {point: trainer_of(maker, point) for point in expected} == expected


def test_a_setting_is_never_dropped(project):
    maker = new_maker("seed=0")
    assert trainer_of(maker, "trainer.accumulate_grad_batches=2") == LIGHTNING  # An extension.
    assert maker.job(["trainer.max_steps=7"]).config.trainer.max_steps == 7
    write({"conf/trainer/lightning.yaml": "max_steps: 7"})
    assert trainer_of(new_maker("seed=0"), "seed=0") == LIGHTNING


@pytest.mark.parametrize("monitor", ["progress", "hooking"])
def test_the_reproduce_line_trains_the_winner_again(cli, sweep, monitor):
    write({"plugins/hooking.py": HOOKING})
    outcome = cli(*sweep.command(f"monitor=[{monitor}]", "seed=0,1", "hydra.launcher.n_jobs=1"))
    assert outcome.code == 0
    assert stored_trainers(sweep) == ["stacked", "stacked"]
    words, winner = shlex.split(sweep.summary["reproduce"]), sweep.summary["winner"]
    assert "trainer=stacked" in words
    assert cli(*words[1:], "hydra.run.dir=again").code == 0
    sweep.assert_equal(winner, "again")
    assert ("called" in Path("again/metrics.jsonl").read_text()) == (monitor == "hooking")


def test_a_sweep_is_extended_with_the_trainer_that_it_began_with(cli, sweep, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(JobMaker, "choose_trainer", lambda *_: None)
        assert cli(*sweep.command("seed=0")).code == 0
    assert cli(*sweep.command("seed=0,1")).code == 0
    assert stored_trainers(sweep) == ["lightning", "lightning"]

    sweep.path.rename("older")
    assert cli(*sweep.command("seed=0")).code == 0
    assert cli(*sweep.command("seed=0,1", "hydra/launcher=basic")).code == 0
    assert stored_trainers(sweep) == ["stacked", "stacked"]

    assert cli("rerun", "older/0", "-m", "seed=3", "hydra.sweep.dir=around").code == 0
    assert json.loads(Path("around/sweep.json").read_text())["pins"]["trainer"] is None


def test_tpe_draws_only_its_random_points_together(cli, sweep, monkeypatch):
    sizes, ask = [], Search.ask
    monkeypatch.setattr(Search, "ask", lambda *given: sizes.append(ask(*given)) or sizes[-1])
    search = ["hydra/sweeper=search", "hydra.sweeper.n_trials=5", "hydra.launcher.n_jobs=1"]
    search += ["hydra.sweeper.n_startup_trials=3", "optimizer.lr=interval(0.001,0.1)"]
    assert cli(*sweep.command(*search, "monitor=[]")).code == 0
    assert list(map(len, sizes)) == [3, 1, 1, 0]
    assert stored_trainers(sweep) == ["stacked"] * 5


@pytest.mark.parametrize(
    ("axis", "is_needed"),
    [("seed=0,1", False), ("model.hidden=[8],[300]", True), ("optimizer=adam,adagrad", True)],
)
def test_torchs_compiler_is_imported_before_the_forks_if_any_trial_needs_it(
    cli, sweep, monkeypatch, axis, is_needed
):
    imported = []
    monkeypatch.setattr(
        "pipeline.components.trainers.stacked.specs.import_modules", imported.extend
    )
    monkeypatch.setattr(dry_run, "_build_in_child", lambda jobs, *_: (jobs[0], "Far enough."))
    assert "Far enough." in cli(*sweep.command("monitor=[]", axis)).err
    assert ("torch._dynamo" in imported) == is_needed
