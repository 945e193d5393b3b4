import json
import math
import os
import random
import shutil
import sqlite3
import subprocess
from pathlib import Path

import mlflow
import psutil
import pytest
from mlflow.projects.utils import get_run_env_vars
from mlflow.utils.validation import _validate_metric_name

from pipeline.core.plugin.config import TrackingOptions
from pipeline.store import tracking
from pipeline.store.folder import RunFolder
from pipeline.store.journal import Journal
from pipeline.store.tracking import link
from pipeline.store.tracking.describe import legal_key

DEFAULTS = TrackingOptions()


def run_of(client, folder):
    return client.get_run(folder.read_result().run_id)


def artifacts(client, run_id, path=None):
    found = set()
    for item in client.list_artifacts(run_id, path):
        found |= artifacts(client, run_id, item.path) if item.is_dir else {item.path}
    return found


def test_a_run_arrives_whole(store, new_run, log_steps, history, capsys):
    folder = new_run(data_fingerprint="ab" * 32, data_source="data/adult.csv")
    options = TrackingOptions(experiment="whole", run_name="first", tags={"team": "a"})
    with tracking.mirror(folder, options):
        assert run_of(store, folder).info.status == "RUNNING"
        log_steps(folder, range(1, 1202))
        for file in ("plots/test.png", "checkpoints/1.ckpt", "model.safetensors"):
            folder.inventory.add(folder.path / file).write_text(file)
        for file in ("plots/mine.png", "patients.csv"):
            (folder.path / file).write_text("the user's")
        metrics = {"validation": {"loss": 0.25, "auc": None}}
        folder.update(status="finished", steps=1201, best_step=7, objective=0.25, metrics=metrics)
    run = run_of(store, folder)
    assert (run.info.status, run.info.run_name, run.data.tags["team"]) == ("FINISHED", "first", "a")
    assert store.get_experiment(run.info.experiment_id).name == "whole"
    assert run.data.params["optimizer.lr"] == "0.1"
    assert run.data.tags["version.mlflow"] == mlflow.__version__
    assert run.data.tags["data.fingerprint"] == "ab" * 32
    assert [data.dataset.name for data in run.inputs.dataset_inputs] == ["adult.csv"]
    assert history(store, folder) == [(step, 1 / step) for step in range(1, 1202)]
    summary = {"objective": 0.25, "best/validation/loss": 0.25, "best/step": 7}
    assert run.data.metrics == summary | {"train/loss": 1 / 1201}
    assert artifacts(store, run.info.run_id) == {
        "config.yaml",
        "result.json",
        "model.safetensors",
        "plots/test.png",
        "provenance/environment.json",
    }
    assert tracking.where(folder, options) == "pipeline ui runs/one"
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("status", "expected"),
    [("failed", "FAILED"), ("interrupted", "KILLED"), ("pruned", "KILLED"), ("running", "FAILED")],
)
def test_the_status_is_set_when_training_raises(store, new_run, status, expected):
    folder = new_run(status=status)
    with pytest.raises(ZeroDivisionError), tracking.mirror(folder, DEFAULTS):
        raise ZeroDivisionError
    run = run_of(store, folder)
    assert (run.info.status, run.data.tags["pipeline.status"]) == (expected, status)


def test_a_resume_keeps_its_store_and_run_and_logs_no_step_twice(
    store, new_run, log_steps, history, wait_until, tmp_path, monkeypatch
):
    folder = new_run()
    with tracking.mirror(folder, DEFAULTS):
        checkpoint = log_steps(folder, [2, 4])
        log_steps(folder, [6, 8])
        folder.update(status="failed", error="boom")
    first = folder.read_result().run_id

    folder = RunFolder(folder.path.rename(tmp_path / "moved"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///elsewhere.db")
    folder.config_file.write_text("optimizer: {name: sgd, lr: 0.5}")
    change = {"key": "optimizer.lr", "old": 0.1, "new": 0.5, "step": 4}
    folder.update(status="running", error=None, changes=[change])
    log_steps(folder, [10])
    with tracking.mirror(folder, DEFAULTS, active=False):
        # The sender reads the old lines before the journal is cut back under it.
        wait_until(lambda: len(history(store, folder)) == 5)
        assert store.get_run(first).info.status == "RUNNING"
        log_steps(folder, range(5, 13), keep_bytes=checkpoint)
        folder.update(status="finished", steps=12)
    run = run_of(store, folder)
    assert (run.info.run_id, run.info.status) == (first, "FINISHED")
    assert history(store, folder) == [(step, 1 / step) for step in [2, *range(4, 13)]]
    assert run.data.params["optimizer.lr"] == "0.1"
    assert run.data.tags["changed.optimizer.lr"] == "0.1 -> 0.5 (step 4)"
    assert "pipeline.error" not in run.data.tags
    assert not Path("elsewhere.db").exists()


def test_odd_names_long_params_and_nan_all_arrive(store, new_run):
    names = ["MAP@k", "MAP#k", "MAP_k", "a//b", "../up", "end/", "x" * 300, "x" * 301, "précision"]
    text = "".join(map(str, range(5000)))
    folder = new_run(settings={"data": {"exclude": text, "a=b": 1}})
    with tracking.mirror(folder, DEFAULTS):
        journal = Journal(folder.inventory.add(folder.journal_file))
        journal.log(1, {name: index for index, name in enumerate(names)} | {"lost": math.nan})
        journal.close()
    data = run_of(store, folder).data
    assert math.isnan(data.metrics.pop("lost"))
    assert sorted(data.metrics.values()) == list(range(len(names)))
    assert {value for key, value in data.tags.items() if key.startswith("name.")} == (
        set(names) - {"MAP_k", "précision"}
    )
    parts = sorted(key for key in data.params if key.startswith("data.exclude"))
    assert "".join(data.params[key] for key in parts) == text


def test_any_name_gets_a_key_of_its_own_that_mlflow_accepts():
    draw = random.Random(0)
    names = {"".join(draw.choices("a1_-./ @:\\é²\n", k=draw.randint(1, 6))) for _ in range(5000)}
    keys = {legal_key(name) for name in names}
    assert len(keys) == len(names)
    for key in keys:
        _validate_metric_name(key)


def test_direct_calls_land_in_the_run_and_the_users_state_is_put_back(store, new_run):
    environment = dict(os.environ)
    theirs = store.create_run(store.create_experiment("theirs", str(Path("mine").absolute())))
    with mlflow.start_run(theirs.info.run_id):
        for name in ("first", "second"):
            folder = new_run(name)
            with tracking.mirror(folder, DEFAULTS):
                mlflow.log_metric(name, 1)
                folder.update(status="interrupted")
            run = run_of(store, folder)
            assert (run.data.metrics, run.info.status) == ({name: 1}, "KILLED")
            assert mlflow.active_run().info.run_id == theirs.info.run_id
    assert mlflow.active_run() is None
    assert store.get_run(theirs.info.run_id).data.metrics == {}
    assert dict(os.environ) == environment


def test_a_nested_run_is_our_runs_child_and_a_plain_start_joins_ours(store, new_run, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "named elsewhere")
    folder, other = new_run(), new_run("other")
    with tracking.mirror(folder, TrackingOptions(experiment="nesting")):
        with mlflow.start_run(nested=True, run_name="child") as child:
            mlflow.log_metric("inner", 1)
        mlflow.log_metric("outer", 2)
    ours, child = run_of(store, folder), store.get_run(child.info.run_id)
    assert (ours.info.run_name, ours.data.metrics) == ("one", {"outer": 2})
    assert child.data.tags["mlflow.parentRunId"] == ours.info.run_id
    assert (child.info.experiment_id, child.data.metrics) == (ours.info.experiment_id, {"inner": 1})
    with tracking.mirror(other, DEFAULTS), mlflow.start_run():
        mlflow.log_metric("plain", 3)
    assert run_of(store, other).data.metrics == {"plain": 3}
    with mlflow.start_run(nested=True) as later:
        assert "mlflow.parentRunId" not in later.data.tags


def test_under_mlflow_run_our_run_is_a_child_of_the_one_that_it_made(store, new_run, monkeypatch):
    experiment = store.create_experiment("project", str(Path("theirs").absolute()))
    outer = store.create_run(experiment).info.run_id
    for name, value in get_run_env_vars(outer, experiment).items():
        monkeypatch.setenv(name, value)
    for name in (None, "chosen"):
        folder = new_run(str(name))
        with tracking.mirror(folder, TrackingOptions(experiment=name)):
            mlflow.log_metric("mine", 1)
        run = run_of(store, folder)
        assert (run.data.tags["mlflow.parentRunId"], run.data.metrics) == (outer, {"mine": 1})
        assert store.get_experiment(run.info.experiment_id).name == (name or "project")
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)  # It is a run of another store.
    with tracking.mirror(new_run("apart"), DEFAULTS) as mirrored:
        assert "mlflow.parentRunId" not in store.get_run(mirrored.run_id).data.tags


def test_many_runs_are_open_at_once_and_close_in_any_order(store, new_run, log_steps, history):
    environment = dict(os.environ)
    folders = [new_run(str(index)) for index in range(4)]
    blocks = [tracking.mirror(folder, DEFAULTS, active=False) for folder in folders]
    mirrors = [block.__enter__() for block in blocks]
    assert dict(os.environ) == environment
    for index in (1, 2, 1):
        with mirrors[index].active():
            mlflow.log_metric("mine", index)
    for index in (2, 0, 3, 1):
        log_steps(folders[index], [index + 1])
        folders[index].update(status="finished")
        blocks[index].__exit__(None, None, None)
    assert (dict(os.environ), mlflow.active_run()) == (environment, None)
    runs = [run_of(store, folder) for folder in folders]
    assert [run.data.metrics.get("mine") for run in runs] == [None, 1, 2, None]
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert [history(store, folder) for folder in folders] == [[(n, 1 / n)] for n in range(1, 5)]


def test_system_metrics_are_logged_on_request_and_go_on_after_a_resume(store, new_run, history):
    folder = new_run(status="finished")
    for _ in range(2):
        with tracking.mirror(folder, TrackingOptions(system_metrics=True)):
            pass
    steps, megabytes = zip(
        *history(store, folder, "system/system_memory_usage_megabytes"), strict=True
    )
    assert (steps[:2], len(steps)) == (
        (0, 1),
        len(folder.path.joinpath("system.jsonl").read_text().splitlines()),
    )
    assert 0 < min(megabytes) <= max(megabytes) < psutil.virtual_memory().total / 1e6
    assert 0 <= run_of(store, folder).data.metrics["system/cpu_utilization_percentage"] <= 100


def test_a_killed_sender_is_replaced(store, new_run, log_steps, history, capsys, monkeypatch):
    # The one that the other tests use takes over, since a new one would have to import MLflow.
    folder, running, killed = new_run(), link.sender_process(), link._SenderProcess(fork=True)
    monkeypatch.setattr(link, "_senders", [killed])
    monkeypatch.setattr(link, "_SenderProcess", lambda: running)
    with tracking.mirror(folder, DEFAULTS, active=False):
        killed.stop()
        log_steps(folder, [1])
    assert history(store, folder) == [(1, 1)]
    assert capsys.readouterr().err == ""


def test_the_default_store_is_made_on_first_use_and_again_after_deletion(
    project, new_run, monkeypatch
):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    home = project / "données 100% ok?"
    home.mkdir()
    monkeypatch.chdir(home)
    for name in ("first", "second"):
        tracking.warm_up(DEFAULTS)
        assert list(home.iterdir()) == []
        folder = new_run(name)
        folder.update(project=str(home))
        with tracking.mirror(folder, DEFAULTS) as mirrored:
            run_id = mirrored.run_id
        assert (home / "runs/artifacts" / run_id / "artifacts/config.yaml").is_file()
        database = sqlite3.connect(home / "runs/mlflow.db")
        assert database.execute("select name from runs").fetchall() == [(name,)]
        database.close()
        shutil.rmtree(home / "runs")


def test_the_commit_the_diff_and_the_plugins_are_recorded(project, store, new_run):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    Path("plugins").mkdir()
    Path("plugins/mine.py").write_text(
        "from pipeline import OptimizerSpec, hookimpl\n"
        "class Mine(OptimizerSpec):\n    def build(self, params): ...\n"
        "@hookimpl\ndef pipeline_components(): return {'mine': Mine}\n"
    )
    Path("notes.txt").write_text("old\n")
    git("init")
    git("add", "notes.txt")
    git("commit", "-m", "first")
    Path("notes.txt").write_text("uri: https://ann:hunter2@host\n")
    folder, private = new_run(), new_run("private")
    for _ in range(2):
        with tracking.mirror(folder, DEFAULTS):
            pass
    with tracking.mirror(private, TrackingOptions(git_diff=False)):
        pass
    run = run_of(store, folder)
    assert run.data.tags["mlflow.source.git.commit"] == git("rev-parse", "HEAD")
    assert run.data.tags["plugin.optimizer.mine"].startswith("plugins/mine.py sha256:")
    assert "-old\n+uri: https://host\n" in (folder.path / "provenance/git.diff").read_text()
    sent = [file.path for file in store.list_artifacts(run.info.run_id, "provenance")]
    assert sent == ["provenance/environment.json"]
    assert not list(private.path.rglob("*.diff"))
    assert not (folder.path / "provenance/resume-1").exists()

    git("commit", "-am", "second")
    with tracking.mirror(folder, DEFAULTS):
        pass
    facts = json.loads((folder.path / "provenance/resume-1/environment.json").read_text())
    assert facts["git"]["commit"] == git("rev-parse", "HEAD")
