import io
from pathlib import Path

import mlflow
import pytest

from pipeline.core.plugin.config import TrackingOptions
from pipeline.store import tracking
from pipeline.store.tracking.tracked import TrackedFolder


@pytest.fixture
def store(project, shared_store):
    return mlflow.MlflowClient(shared_store)


def add(folder, name, size=10):
    file = folder.path / name
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(b"x" * size)
    return file


def test_it_shows_the_size_asks_and_removes_the_mlflow_runs_too(
    stored_run, stored_sweep, store, cli, monkeypatch
):
    run, sweep, other = stored_run("one", "base"), stored_sweep("sweep"), stored_run("other")
    add(run, "model.safetensors", 2_000_000)
    assert cli("sync").code == 0
    gone = [folder.read_state().run_id for folder in (run, sweep)]
    gone.append(TrackedFolder(sweep.path / "1").read_state().run_id)
    copies = Path(store.get_run(gone[0]).info.artifact_uri.removeprefix("file://"))
    assert (copies / "model.safetensors").is_file()
    ranking = Path(store.download_artifacts(gone[1], "ranking.csv")).read_text().splitlines()
    assert ranking[0].startswith("rank,optimizer.lr,validation/loss,")
    assert ranking[1:] == ["1,0.1,0.1,,1,0,0", "2,0.2,0.2,,1,0,1"]

    for typed, code in (("", 2), ("\n", 1), ("y\n", 0)):
        assert run.holds_run()
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        outcome = cli("remove", "base", "sweep", "sweep/0", "runs/one")
        assert (outcome.code, "Delete 2.0 MB?" in outcome.out) == (code, True), outcome
    assert list(Path("runs").iterdir()) == [Path("runs/other")]
    assert {store.get_run(run_id).info.lifecycle_stage for run_id in gone} == {"deleted"}
    assert not copies.exists()
    assert store.get_run(other.read_state().run_id).info.lifecycle_stage == "active"


def test_what_is_live_or_not_a_run_is_refused_before_anything_goes(
    project, stored_run, stored_sweep, cli
):
    idle, live, sweep = stored_run("idle"), stored_run("live"), stored_sweep("sweep")
    Path("theirs").mkdir()
    Path("theirs/result.json").write_text('{"score": 1}')
    home = stored_run("home")
    home.update(project=str(home.path))
    before = sorted(path for path in project.rglob("*") if path.suffix != ".lock")
    refusals = {
        "live": "is running",
        "runs": "is not a run",
        "theirs": "may not be a run",
        "sweep/0": "is part of runs/sweep",
        "home": "holds the project",
    }
    with live.owned():
        for name, message in refusals.items():
            outcome = cli("remove", idle.path, name, "--yes")
            assert (outcome.code, message in outcome.err) == (2, True), outcome
    with sweep.owned():
        assert "is running" in cli("remove", "sweep/0", "--checkpoints", "--yes").err
    assert sorted(path for path in project.rglob("*") if path.suffix != ".lock") == before


def test_only_the_runs_own_files_go(project, stored_run, cli):
    run, nested = stored_run("one"), stored_run("one/inner")
    with run.inventory.recording():
        add(run, "samples.png")
    by_user = add(run, "notes.md")
    Path("data").mkdir()
    Path("data/rows.csv").touch()
    run.exports.symlink_to(project / "data")
    outcome = cli("remove", "one", "--yes")
    assert "It keeps runs/one/notes.md" in outcome.out
    assert sorted(run.path.iterdir()) == [run.exports, nested.path, by_user]
    assert (nested.holds_run(), Path("data/rows.csv").exists()) == (True, True)


def test_an_option_drops_only_the_checkpoints(stored_sweep, cli):
    sweep = stored_sweep("sweep")
    before = set(sweep.path.glob("**/[!.]*"))
    for trial in "01":
        add(sweep, f"{trial}/checkpoints/step-000000001.ckpt", 1500)
    assert cli("remove", "sweep", "--checkpoints", "-y").out.endswith("Deleted 3.0 kB.\n")
    assert set(sweep.path.glob("**/[!.]*")) == before


def test_a_run_is_kept_while_its_store_cannot_be_reached(stored_run, cli):
    run = stored_run("one")
    tracking.update(run, TrackingOptions())
    TrackedFolder(run.path).note(uri="nonsense://store")
    outcome = cli("remove", "one", "--yes")
    assert (outcome.code, "--keep-mlflow" in outcome.err, run.holds_run()) == (1, True, True)
    assert cli("remove", "one", "--yes", "--keep-mlflow").code == 0
    assert not run.path.exists()


def test_another_run_inside_the_folder_keeps_its_list(stored_run, cli):
    stored_run("one")
    nested = stored_run("one/backup")
    nested.inventory.add(nested.path / "more.png").touch()
    before = sorted(nested.path.rglob("*"))
    assert cli("remove", "one", "--yes").code == 0
    assert sorted(nested.path.rglob("*")) == before
