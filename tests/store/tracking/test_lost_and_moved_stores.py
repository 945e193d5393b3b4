"""The default store, deleted, moved and copied."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import mlflow
import pytest
from mlflow.experiments import commands as experiments

from pipeline.core.plugin.config import TrackingOptions
from pipeline.store import tracking
from pipeline.store.folder import RunFolder
from pipeline.store.result import Result
from pipeline.store.tracking.address import sqlite_uri

DEFAULTS = TrackingOptions(experiment="ours")
WEIGHTS = b"w" * 100_000
ECHO = """sh -c 'printf "%s\\n" "$MLFLOW_TRACKING_URI" "$@"' sh"""


@pytest.fixture(autouse=True)
def default_store(project, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")


def make_run(home, name, send=True):
    folder = RunFolder(home / "runs" / name)
    folder.path.mkdir(parents=True)
    folder.config_file.write_text("export_name: final\nexporter: {mlflow: {register_as: best}}")
    folder.weights_file().write_bytes(WEIGHTS)
    folder.write_result(Result(status="finished", project=str(home), ended_at=time.time()))
    if send:
        tracking.update(folder, DEFAULTS)
    return folder


def query(home, sql):
    with closing(sqlite3.connect(home / "runs/mlflow.db")) as database, database:
        return database.execute(sql).fetchall()


def client_of(home):
    return mlflow.MlflowClient(sqlite_uri(home / "runs/mlflow.db"))


def snapshot(root):
    return {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}


def cut_short(file):
    file.write_bytes(WEIGHTS[:10])


def test_a_copied_run_that_goes_its_own_way_gets_its_own_mlflow_run(project, log_steps, cli):
    original = make_run(project, "a", send=False)
    log_steps(original, [1])
    tracking.update(original, DEFAULTS)
    run_id = original.read_result().run_id
    for name in ("b", "c"):
        shutil.copytree(original.path, project / "runs" / name)
    assert cli("sync").out == "Runs: 3 up to date.\n"
    assert cli("remove", "runs/c", "--yes").code == 0

    log_steps(copy := RunFolder(project / "runs/b"), [2])
    tracking.update(copy, DEFAULTS)
    copy_id = copy.read_result().run_id
    points = query(project, "select run_uuid, step from metrics")
    assert sorted(points) == sorted([(run_id, 1), (copy_id, 1), (copy_id, 2)])
    assert query(project, "select lifecycle_stage from runs") == [("active",)] * 2

    moved = RunFolder(original.path.rename(project / "runs/moved"))
    tracking.update(moved, DEFAULTS)
    assert moved.read_result().run_id == run_id
    assert cli("sync").out == "Runs: 2 up to date.\n"


def test_sync_rebuilds_whatever_the_store_has_lost(project, log_steps, add_model, cli):
    sweep = RunFolder(project / "runs/sweep")
    trial = make_run(project, "sweep/0", send=False)
    (sweep.path / "sweep.json").write_text('{"format": 1, "status": "finished"}')
    log_steps(trial, [1, 2])
    add_model(trial)
    artifacts = project / "runs/artifacts"
    losses = [
        (lambda: None, "2 sent"),
        (lambda: None, "2 up to date"),
        (lambda: (project / "runs/mlflow.db").unlink(), "2 sent"),
        (lambda: shutil.rmtree(artifacts / "models"), "1 sent, 1 up to date"),
        (lambda: next(artifacts.rglob("python_model.pkl")).unlink(), "1 sent, 1 up to date"),
        (lambda: cut_short(next(artifacts.rglob("model.safetensors"))), "1 sent, 1 up to date"),
        (lambda: shutil.rmtree(artifacts), "2 sent"),
        (lambda: query(project, "update runs set lifecycle_stage = 'deleted'"), "2 sent"),
        (lambda: query(project, "update runs set status = 'RUNNING'"), "2 sent"),
        (lambda: query(project, "delete from runs where name = 'sweep'"), "2 sent"),
    ]
    for lose, report in losses:
        lose()
        outcome = cli("sync")
        assert outcome.out == f"Runs: {report}.\n", outcome.err
        run_id, parent_id = trial.read_state().run_id, sweep.read_state().run_id
        runs = query(project, "select run_uuid, status, lifecycle_stage from runs order by name")
        assert runs == [(run_id, "FINISHED", "active"), (parent_id, "FINISHED", "active")]
        parents = query(project, "select value from tags where key = 'mlflow.parentRunId'")
        assert parents == [(parent_id,)]
        assert query(project, "select step, value from metrics") == [(1, 1), (2, 0.5)]
        assert (artifacts / run_id / "artifacts/model.safetensors").read_bytes() == WEIGHTS
        ((model,),) = query(project, "select model_id from logged_models")
        assert (artifacts / "models" / model / "artifacts/python_model.pkl").is_file()
        assert query(project, "select name, version from model_versions") == [("best", 1)]


def test_the_hint_for_a_deleted_experiment_works_when_it_is_pasted(project, cli, monkeypatch):
    home = project / "Ann's  project"
    folder = make_run(home, "one")
    monkeypatch.chdir(home)
    client = client_of(home)
    client.delete_experiment(client.get_experiment_by_name("ours").experiment_id)
    outcome = cli("sync")
    assert outcome.code == 1
    # A shell reads the command. ECHO stands in for Python, which would import MLflow anew.
    pasted = re.search("`(.*)`", outcome.err)[1].replace(f"{sys.executable} -m mlflow", ECHO)
    uri, group, *words = subprocess.check_output(pasted, shell=True, text=True).splitlines()
    with monkeypatch.context() as patch:
        patch.chdir(project)
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        patch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
        assert group == experiments.name
        experiments(words, standalone_mode=False)
    assert cli("sync").code == 0
    assert client.get_run(folder.read_result().run_id).info.lifecycle_stage == "active"


@pytest.mark.parametrize("format", [1, 2])
def test_a_copied_project_keeps_its_files_to_itself_whatever_its_name(
    format, project, add_model, cli, monkeypatch
):
    first = project / "first"
    folder = make_run(first, "old", send=False)
    add_model(folder)
    tracking.update(folder, DEFAULTS)
    if format == 1:
        query(first, "update experiments set artifact_location = substr(artifact_location, 8)")
        query(first, "update runs set artifact_uri = substr(artifact_uri, 8)")
        query(first, "update logged_models set artifact_location = substr(artifact_location, 8)")
        query(first, "update model_versions set storage_location = substr(storage_location, 8)")
        query(first, "delete from experiment_tags")
        notes = json.loads((folder.path / "tracking.json").read_text())
        notes["settled"] = notes.pop("delivered_record")
        del notes["place_in_project"]
        (folder.path / "tracking.json").write_text(json.dumps(notes))

    homes = [first, project / "My%20Project", project / "deep/#1 é?"]
    if format == 1:  # After one copy, its store is like any other.
        del homes[1]
    for source, home in pairwise(homes):
        shutil.copytree(source, home)
        before = snapshot(source)
        monkeypatch.chdir(home)
        old = RunFolder(home / "runs/old")
        old.inventory.add(old.path / "later.txt").write_text(home.name)
        tracking.update(old, DEFAULTS)
        new = make_run(home, f"new-{len(home.name)}")
        assert cli("sync").out.endswith(
            f" {len(list(home.glob('runs/*/result.json')))} up to date.\n"
        )
        assert snapshot(source) == before
        shutil.rmtree(source)
        for run, name in ((old, "later.txt"), (new, "model.safetensors")):
            location = client_of(home).get_run(run.read_result().run_id).info.artifact_uri
            assert location.startswith(home.as_uri())
            copy = Path(mlflow.artifacts.download_artifacts(f"{location}/{name}"))
            assert copy.read_bytes() == (run.path / name).read_bytes()
        ((location,),) = query(home, "select storage_location from model_versions")
        assert location.startswith(f"{home.as_uri()}/runs/artifacts/models/")
    assert list(project.iterdir()) == [project / "deep"]
    assert list((project / "deep").iterdir()) == [homes[-1]]


def test_a_copy_without_the_store_gets_a_new_one(project, cli, monkeypatch):
    first, second = project / "first", project / "second"
    make_run(first, "one")
    shutil.copytree(first / "runs/one", second / "runs/one")
    before = snapshot(first)
    monkeypatch.chdir(second)
    assert cli("sync").out == "Runs: 1 sent.\n"
    assert (query(second, "select name from runs"), snapshot(first)) == ([("one",)], before)


def test_an_experiment_with_a_place_of_its_own_keeps_it(project):
    make_run(project, "one")
    client_of(project).create_experiment("theirs", str(project / "shared/artifacts"))
    folder = make_run(project, "two", send=False)
    tracking.update(folder, TrackingOptions(experiment="theirs"))
    copy = project / "shared/artifacts" / folder.read_result().run_id / "artifacts/config.yaml"
    assert copy.is_file()


def test_an_edit_in_place_reaches_no_copy_and_no_registered_model(project, add_model, cli):
    folder = make_run(project, "one", send=False)
    add_model(folder)
    tracking.update(folder, DEFAULTS)
    artifacts = project / "runs/artifacts"
    before = snapshot(artifacts)
    folder.weights_file().write_bytes(WEIGHTS.upper())
    (folder.exports / "final/mlflow/python_model.pkl").write_bytes(b"edited")
    assert cli("sync").code == 0
    assert snapshot(artifacts) == before

    shutil.rmtree(artifacts / "models")
    outcome = cli("sync")
    assert (outcome.code, "was edited after it was logged" in outcome.err) == (1, True)
    assert not list(artifacts.rglob("python_model.pkl"))


def test_sync_undoes_the_hard_links_of_an_earlier_release(project, add_model, cli):
    folder = make_run(project, "one", send=False)
    add_model(folder)
    exported = folder.exports / "final/mlflow/python_model.pkl"
    folder.inventory.add(folder.exports / "final/model.pkl").hardlink_to(exported)
    tracking.update(folder, DEFAULTS)
    query(project, "delete from logged_model_tags where tag_key = 'pipeline.content'")
    artifacts = project / "runs/artifacts"
    for own in (exported, folder.weights_file()):
        copy = next(artifacts.rglob(own.name))
        copy.unlink()
        copy.hardlink_to(own)
    before = snapshot(artifacts), snapshot(folder.exports)
    assert cli("sync").code == 0
    assert (snapshot(artifacts), snapshot(folder.exports)) == before
    assert {file.stat().st_nlink for file in snapshot(project / "runs")} == {1}

    exported.write_bytes(b"edited")
    assert cli("sync").code == 0
    assert snapshot(artifacts) == before[0]
