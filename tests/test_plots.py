"""Each kind of run really draws its pictures here. Most other tests skip the drawing."""

from pathlib import Path

import numpy as np
from PIL import Image
from plain_training import save_rows
from repository import ROOT

import pipeline
from pipeline.core.config.compose import Composer
from pipeline.run import RunJob, train_together

SHORT = ["trainer.max_steps=3", "exporter=[]"]


def assert_plots(folder):
    files = sorted(Path(folder, "plots").iterdir())
    assert [file.name for file in files] == ["test.png", "validation.png"]
    for file in files:
        with Image.open(file) as picture:
            assert np.asarray(picture.convert("L")).std() > 5, "The picture is blank."


def test_a_single_regression_run(project):
    x = np.random.default_rng(0).normal(size=(100, 3))
    np.savez("rows.npz", x=x, y=x.sum(1))
    assert_plots(pipeline.train(["data=arrays", "data.path=rows.npz", *SHORT]))


def test_a_users_module(project):
    Path("mine.py").symlink_to(ROOT / "tests/run/users_project.py")
    data = ["data=custom", "data._target_=mine.Loaders"]
    assert_plots(pipeline.train([*data, "model=custom", "model._target_=mine.Classifier", *SHORT]))


def test_a_stack(project):
    overrides = [*save_rows(), "trainer=stacked", *SHORT]
    jobs = [RunJob(Composer().config([*overrides, f"seed={n}"]), Path(f"run{n}")) for n in (0, 1)]
    assert [result.status for _, result in train_together(jobs)] == ["finished"] * 2
    for job in jobs:
        assert_plots(job.path)


def test_a_spawned_command(spawn):
    command = spawn("train", *save_rows(), *SHORT, "hydra.run.dir=run")
    assert command.wait() == 0, command.output
    assert_plots("run")


def test_trials_are_drawn_in_their_sweeps_report_and_in_a_rerun(cli):
    sweep = ["-m", "seed=0,1", "hydra.sweep.dir=sweep", "hydra.launcher.n_jobs=1"]
    assert cli("train", *save_rows(), "trainer=stacked", *SHORT, *sweep).code == 0
    assert not list(Path("sweep").rglob("*.png"))
    assert "<svg" in Path("sweep/report.html").read_text()
    assert cli("rerun", "sweep", "hydra.run.dir=again").code == 0
    assert_plots("again")


def test_a_comparison(cli):
    budget = ["--trials=2", "--seeds=2", "hydra.launcher.n_jobs=1", "trainer.max_steps=3"]
    outcome = cli("compare", "adamw", "sgd", *save_rows(), *budget, "-o", "compared")
    assert outcome.code == 0, outcome
    assert "<svg" in Path("compared/report.html").read_text()
    figures = list(Path("compared/figures").iterdir())
    assert figures
    assert all(figure.read_bytes().startswith(b"%PDF") for figure in figures)
