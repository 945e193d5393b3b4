"""A warm start knows its parent, and stored runs and sweeps keep their splits."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pipeline
from pipeline.components.models.build import load_data
from pipeline.components.models.seen_rows import read_row_splits
from pipeline.core.config.compose import Composer
from pipeline.run import train
from pipeline.run.saved.evaluate import evaluate_run
from pipeline.store.folder import RunFolder
from pipeline.store.lineage import SweepPins

pytestmark = pytest.mark.usefixtures("project")
QUICK = ["trainer=stacked", "trainer.max_steps=2", "exporter=[]", "model.hidden=[4]"]
QUICK += ["baseline=none", "monitor=[]"]
TABLE = ["data=table", "data.path=t.csv", "data.target=y", *QUICK]
SWEEP = ["-m", "hydra.sweep.dir=runs/sweep", "hydra.launcher.n_jobs=1"]


def write_table(rows, copies=1):
    values = np.random.default_rng(0).normal(size=(rows, 4))
    frame = pd.DataFrame(values[:, :3], columns=list("abc")).assign(y=values[:, 3] > 0)
    pd.concat([frame] * copies).to_csv("t.csv", index=False)


def trained(name, *overrides):
    return RunFolder(pipeline.train([*overrides, f"hydra.run.dir=runs/{name}"]).path)


def forget(file, *fields):
    record = json.loads(Path(file).read_text())
    Path(file).write_text(json.dumps({k: v for k, v in record.items() if k not in fields}))


def trained_as_before(name, *overrides):
    """A run of format 2, and the splits of its rows."""
    config = Composer().config(overrides)
    config = config.model_copy(update={"lineage": config.lineage._replace(split_version=1)})
    train(config, Path("runs", name))
    run = RunFolder(Path("runs", name))
    splits = read_row_splits(run).splits
    (run.path / "rows.npz").unlink()
    forget(run.result_file, "parent", "split_version")
    return run, splits


def test_a_child_keeps_its_split_without_its_parent_and_a_rerun_needs_the_same_weights(cli):
    write_table(200)
    parent = trained("jan", *TABLE)
    write_table(230)
    child = trained("feb", *TABLE, "model.init_from=latest")
    record = child.read_result().parent
    assert record.path == "runs/jan"
    assert record.weights_sha256 == hashlib.sha256(parent.weights_file().read_bytes()).hexdigest()
    assert (read_row_splits(child).splits[:200] == read_row_splits(parent).splits).all()
    assert cli("rerun", "runs/feb", "hydra.run.dir=runs/same").code == 0

    shutil.rmtree(parent.path)
    assert evaluate_run(child)["test"] == pytest.approx(child.read_result().metrics["test"])
    assert "which is gone" in cli("rerun", "runs/feb").err
    trained("jan", *TABLE, "seed=1")
    refused = cli("rerun", "runs/feb")
    assert refused.code == 2
    assert "add model.init_from=runs/jan" in refused.err
    assert cli("rerun", "runs/feb", "model.init_from=runs/jan").code == 0


def test_a_warm_start_is_refused_if_rounding_has_disguised_the_parents_rows(cli):
    write_table(500)
    trained("jan", *TABLE)
    for decimals in (2, 6):
        write_table(520)
        pd.read_csv("t.csv").round(decimals).to_csv("t.csv", index=False)
        refused = cli("train", *TABLE, "model.init_from=runs/jan")
        assert (refused.code, "as after rounding" in refused.err) == (2, True)


def test_new_rows_that_lie_close_to_the_parents_by_chance_are_accepted():
    def write(seed):
        values = np.random.default_rng(seed).normal(size=1000)
        pd.DataFrame({"a": values, "y": values > 0}).to_csv("t.csv", index=False)

    write(0)
    trained("jan", *TABLE)
    write(1)
    assert load_data(Composer().config([*TABLE, "model.init_from=runs/jan"])).splits["test"].rows


def test_a_sweep_pins_latest_once(cli):
    write_table(100)
    trained("first", *TABLE)
    assert cli("train", *SWEEP, *TABLE, "model.init_from=latest", "seed=1,2").code == 0
    trained("second", *TABLE, "seed=7")
    assert cli("resume", "runs/sweep", "seed=1,2,3").code == 0
    parents = [RunFolder(f"runs/sweep/{n}").read_result().parent for n in range(3)]
    assert {parent.path for parent in parents} == {"runs/first"}
    assert cli("resume", "runs/first", "trainer.max_steps=9").code == 0
    refused = cli("resume", "runs/sweep", "seed=1,2,3,4")
    assert (refused.code, "weights of runs/first have changed" in refused.err) == (2, True)


def test_an_older_run_keeps_a_split_that_divides_copies(cli):
    write_table(60, copies=3)
    run, splits = trained_as_before("old", *TABLE)
    assert (splits[:60] != splits[60:120]).any()
    assert cli("resume", run.path, "trainer.max_steps=3").code == 0
    assert (load_data(run.read_config(), run.read_schema()).row_splits.splits == splits).all()


@pytest.mark.parametrize("copies", [1, 3])
def test_a_rerun_and_a_diff_say_when_an_older_run_held_out_other_rows(cli, copies):
    write_table(60, copies)
    trained_as_before("old", *TABLE)
    rerun = cli("rerun", "runs/old", "hydra.run.dir=runs/new")
    assert ("held out other rows" in rerun.err) == (copies > 1)
    assert ("  split " in cli("diff", "runs/old", "runs/new").out) == (copies > 1)


def test_a_sweep_is_refused_if_its_parents_lead_to_different_splits(cli):
    write_table(100)
    trained("jan", *TABLE)
    sweep = ["train", *SWEEP, *TABLE, "model.init_from=null,runs/jan"]
    write_table(130)
    refused = cli(*sweep)
    assert (refused.code, "scored on different rows" in refused.err) == (2, True)
    write_table(100)
    done = cli(*sweep)
    assert (done.code, "scored on different rows" in done.err) == (0, False)


def test_an_older_sweep_is_extended_with_its_own_splits(cli, monkeypatch):
    write_table(60, copies=3)
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.sweep.start.pins_of", lambda *_: SweepPins(split_version=1))
        assert cli("train", *SWEEP, *TABLE, "data.folds=3", "data.fold=0,1").code == 0
    forget("runs/sweep/sweep.json", "pins")
    assert cli("resume", "runs/sweep", "data.fold=0,1,2").code == 0
    splits = np.stack([read_row_splits(RunFolder(f"runs/sweep/{n}")).splits for n in range(3)])
    assert ((splits == 1).sum(axis=0) == (splits[0] != 2)).all()


def test_an_older_parents_rows_are_found_in_a_table_that_has_grown_in_place():
    write_table(200)
    _, first = trained_as_before("jan", *TABLE)
    write_table(220)
    _, second = trained_as_before("feb", *TABLE, "model.init_from=runs/jan")
    write_table(400)
    data = load_data(Composer().config([*TABLE, "model.init_from=runs/feb"]))
    assert data.warnings == []
    assert not data.row_splits.splits[np.flatnonzero(first == 0)].any()
    assert not data.row_splits.splits[np.flatnonzero(second == 0)].any()
    pd.read_csv("t.csv")[::-1].to_csv("t.csv", index=False)
    data = load_data(Composer().config([*TABLE, "model.init_from=runs/jan"]))
    assert "runs/jan kept no record of its rows" in data.warnings[0]


@pytest.mark.parametrize("file", ["t.npz", "t.parquet"])
def test_an_older_parents_rows_are_found_in_a_file_that_was_saved_again_with_more(file):
    def save(rows):
        write_table(rows)
        frame = pd.read_csv("t.csv")
        frame.to_parquet("t.parquet")
        np.savez("t.npz", x=frame[list("abc")], y=frame.y)

    kind = "data=arrays" if file == "t.npz" else "data=table"
    settings = [kind, f"data.path={file}", "data.target=y", *QUICK]
    save(203)
    _, before = trained_as_before("old", *settings)
    save(260)
    data = load_data(Composer().config([*settings, "model.init_from=runs/old"]))
    assert (data.row_splits.splits[:203] == before).all()


def test_an_older_parents_images_are_found_in_a_folder_that_has_grown():
    random = np.random.default_rng(0)

    def add(numbers):
        for number in numbers:
            Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
            pixels = random.integers(256, size=(4, 4), dtype=np.uint8)
            Image.fromarray(pixels).save(f"photos/{number % 2}/{number:02}.png")

    images = ["data=images", "data.path=photos", "model=mlp", *QUICK]
    add(range(40))
    _, before = trained_as_before("old", *images)
    add(range(40, 50))
    data = load_data(Composer().config([*images, "model.init_from=runs/old"]))
    assert (data.row_splits.splits.reshape(2, 25)[:, :20].ravel() == before).all()


def test_with_folds_by_time_the_last_fold_wins(cli):
    random, days = np.random.default_rng(0), np.arange(200)
    amounts = random.normal(size=200) * np.where(days < 90, 0.01, days)
    pd.DataFrame({"day": days, "x": random.random(200), "y": amounts}).to_csv("t.csv", index=False)
    with_time = [*TABLE, "data.time=day", "data.folds=3", "objective=validation/rmse"]
    assert cli("train", *SWEEP, *with_time).code == 0
    summary = json.loads(Path("runs/sweep/sweep.json").read_text())
    assert min(summary["trials"], key=lambda trial: trial["objective"])["folder"] == "0"
    assert summary["winner"] == summary["ranking"][0]["trials"][0] == "2"
