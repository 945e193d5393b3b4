"""What counts as a run's own file, and what a command refuses to write over."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.store.inventory import InTheWay, Inventory

TINY = ["trainer=stacked", "model=linear", "trainer.max_epochs=1", "exporter=[]"]
STORED = Path(__file__).parent


def rows(seed=0):
    values = np.random.default_rng(seed).normal(size=(60, 2))
    return pd.DataFrame({"a": values[:, 0], "b": values[:, 1], "y": ["yes", "no"] * 30})


def files_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def test_it_lists_what_this_process_writes_and_not_what_another_does_meanwhile(tmp_path):
    inventory = Inventory(tmp_path)
    (tmp_path / "before.txt").write_text("mine")
    with inventory.recording():
        (tmp_path / "logs").mkdir()
        (tmp_path / "logs/new\nline.tmp").write_text("a logger's")
        (tmp_path / "logs/new\nline.tmp").rename(tmp_path / "logs/a.csv")
        subprocess.run([sys.executable, "-c", "open('logs/b.csv', 'w')"], cwd=tmp_path, check=True)
        with pytest.raises(InTheWay, match=r"before\.txt is in the way"):
            (tmp_path / "before.txt").write_text("a plugin's")
        with pytest.raises(InTheWay):
            (tmp_path / "logs/a.csv").replace(tmp_path / "logs/b.csv")
    (tmp_path / "after.txt").write_text("mine")
    assert inventory.files() == [tmp_path / "logs/a.csv"]
    assert (tmp_path / "before.txt").read_text() == "mine"


def test_a_file_is_listed_even_if_its_writer_is_killed_at_once(tmp_path):
    if (child := os.fork()) == 0:
        with Inventory(tmp_path).recording():
            (tmp_path / "half.bin").touch()
            os._exit(9)
    os.waitpid(child, 0)
    assert Inventory(tmp_path).files() == [tmp_path / "half.bin"]


def test_a_torn_line_or_a_name_outside_the_folder_does_no_harm(tmp_path):
    (tmp_path / "outside.txt").touch()
    inventory = Inventory(tmp_path / "run")
    inventory.add(tmp_path / "run/a").touch()
    with inventory.file.open("a") as file:
        file.write('+ "../outside.txt"\n+ "cut sh')
    inventory.add(tmp_path / "run/b").touch()
    assert [file.name for file in inventory.files()] == ["a", "b"]


@pytest.mark.parametrize(
    ("taken", "is_sweep"),
    [
        *[(name, False) for name in ("sample.parquet", "tracking.json", "provenance/a.txt")],
        *[(name, True) for name in ("report.html", "old/result.json", "1/config.yaml")],
    ],
)
def test_nothing_starts_where_it_would_overwrite_or_adopt(taken, is_sweep, cli):
    file = Path("exp", taken)
    file.parent.mkdir(parents=True)
    file.write_text("{}")
    where = ["-m", "seed=0,1", "hydra.sweep.dir=exp"] if is_sweep else ["hydra.run.dir=exp"]
    outcome = cli("train", *TINY, *where)
    assert (outcome.code, "Choose another hydra." in outcome.err) == (2, True)
    assert (files_in(Path("exp")) - {".owner.lock"}, file.read_text()) == ({taken}, "{}")


def test_no_output_replaces_what_the_command_or_its_run_reads(cli):
    Path("parts").mkdir()
    for name in ("train.csv", "march.csv", "new.csv", "parts/1.csv", "earlier.csv"):
        rows().to_csv(name, index=False)
    Path("link.csv").symlink_to("train.csv")
    Path("link.html").symlink_to("train.csv")
    data = ["data=table", "data.path=train.csv", "data.target=y", "+eval.march.path=march.csv"]
    assert cli("train", *TINY, *data, "hydra.run.dir=exp").code == 0
    for name in ("train.csv", "link.csv", "march.csv", "exp/sample.parquet", "exp/metrics.jsonl"):
        before = Path(name).read_bytes()
        outcome = cli("predict", "exp", "new.csv", "-o", name)
        assert (outcome.code, Path(name).read_bytes()) == (2, before), outcome
    assert cli("predict", "exp", "parts/*.csv", "-o", "parts/1.csv").code == 2
    assert cli("report", "exp", "-o", "link.html").code == 2
    for name in ("earlier.csv", "exp/answers.csv", "exp/answers.csv"):
        assert cli("predict", "exp", "new.csv", "-o", name).code == 0
    assert cli("remove", "exp", "--yes").code == 0
    assert files_in(Path("exp")) == {"answers.csv"}


def test_remove_names_warm_starts_and_deletes_the_frames_that_no_run_uses(cli, tmp_path_factory):
    away = tmp_path_factory.mktemp("away")

    def train(folder, *more):
        pipeline.train([*TINY, "data.target=y", f"hydra.run.dir={folder}", *more], data=rows())

    train("runs/parent")
    train("elsewhere/child", "model.init_from=runs/parent")
    train(away / "run")
    (away / "run").rename(away / "moved")
    (frame,) = Path("runs/data").glob("*.parquet")
    rows(1).to_parquet(mine := Path("runs/data/0123456789abcdef.parquet"))

    said = cli("remove", "runs/parent", "--yes").out
    assert "elsewhere/child was started from runs/parent" in said
    assert cli("remove", "elsewhere/child", "--yes").code == 0
    assert frame.exists()
    assert f"It deletes {frame}" in cli("remove", away / "moved", "--yes").out
    assert list(Path("runs/data").iterdir()) == [mine]


def test_what_the_caller_saves_during_online_training_is_the_callers(cli):
    overrides = ["model=linear", "exporter=[]", "hydra.run.dir=exp"]
    with pipeline.OnlineTrainer(overrides, minibatch_size=2) as trainer:
        for step in range(4):
            trainer.train_on_example([step, 1.0], step + 0.5)
            Path(f"exp/{step}.txt").write_text("mine")
    assert cli("remove", "exp", "--yes").code == 0
    assert files_in(Path("exp")) == {"0.txt", "1.txt", "2.txt", "3.txt"}


def test_what_loggers_callbacks_and_hydra_write_goes_with_the_run(cli):
    extras = [
        "trainer.callbacks=[{_target_:pytorch_lightning.callbacks.ModelCheckpoint}]",
        "trainer.loggers=[{_target_:pytorch_lightning.loggers.CSVLogger}]",
        *("+monitor=tensorboard", "hydra.output_subdir=.hydra", "hydra.run.dir=exp"),
    ]
    outcome = cli("train", "model=linear", "trainer.max_steps=2", "exporter=[]", *extras)
    assert outcome.code == 0, outcome
    assert {Path(name).suffix for name in files_in(Path("exp/lightning"))} >= {".ckpt", ".csv"}
    assert cli("remove", "exp", "--yes").code == 0
    assert not Path("exp").exists(), files_in(Path("exp"))


@pytest.mark.parametrize("format", [1, 2])
def test_of_an_older_run_only_our_exact_names_are_removed(format, project, cli):
    records = ("result.json", "sweep.json", "comparison.json")
    source = STORED / f"format-{format}"
    stored = [file.parent for file in source.glob("*/*.json") if file.name in records]
    assert len(stored) > 3
    mine = {"model_old.safetensors", "plots/roc.png", "checkpoints/step-best.ckpt", "sample.csv"}
    mine |= {"export/final/card.md", "tables/mine.tex", "provenance/why.txt"}
    for folder in stored:
        copy = Path(shutil.copytree(folder, project / "runs" / folder.name))
        for name in mine:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_text("mine")
        assert cli("remove", copy, "--yes").code == 0
        assert files_in(copy) == mine


def test_a_users_file_stays_theirs_when_a_plugin_moves_its_folder(tmp_path):
    inventory = Inventory(tmp_path)
    inventory.add(tmp_path / "plots/ours.png").touch()
    (tmp_path / "plots/mine.png").touch()
    (tmp_path / "notes.md").touch()
    with inventory.recording():
        (tmp_path / "plots").rename(tmp_path / "earlier")
        (tmp_path / "notes.md").rename(tmp_path / "earlier/notes.md")
    assert inventory.files() == [tmp_path / "earlier/ours.png"]


def test_a_file_that_compiled_code_writes_is_listed_if_it_was_touched_first(tmp_path):
    import torch
    from safetensors.torch import save_file

    inventory, files = Inventory(tmp_path), [tmp_path / "a.pt", tmp_path / "b.safetensors"]
    with inventory.recording():
        for file, save in zip(files, (torch.save, save_file), strict=True):
            file.touch()
            save({"x": torch.ones(2)}, file)
    assert inventory.files() == files
    assert all(file.stat().st_size for file in files)


def test_a_link_that_a_plugin_makes_does_not_upload_the_users_file(project):
    from pipeline.store.tracking.artifacts import _uploads
    from pipeline.store.tracking.tracked import TrackedFolder

    rows().to_csv("rows.csv", index=False)
    run = pipeline.train([*TINY, "data=table", "data.path=rows.csv", "data.target=y"])
    folder = TrackedFolder(run.path)
    with folder.inventory.recording():
        (run.path / "rows.csv").symlink_to(project / "rows.csv")
        (run.path / "best.safetensors").symlink_to("model.safetensors")
    names = dict(_uploads(folder, [], with_models=False))
    assert ("rows.csv" in names, "best.safetensors" in names) == (False, True)
