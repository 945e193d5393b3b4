import json
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager

import psutil
import pytest

from pipeline.core.plugin.config import TrackingOptions
from pipeline.store import tracking
from pipeline.store.folder import RunFolder
from pipeline.store.tracking import link, mirroring
from pipeline.store.tracking.address import sqlite_file
from pipeline.store.tracking.tracked import TrackedFolder

DEFAULTS = TrackingOptions()


def write_group(path, name="sweep.json", **fields):
    path.mkdir(parents=True, exist_ok=True)
    file = path / name
    known = json.loads(file.read_text()) if file.exists() else {"format": 1, "status": "running"}
    file.write_text(json.dumps(known | fields))


@contextmanager
def group_mirror(path):
    with RunFolder(path).owned(), tracking.mirror_group(path, DEFAULTS) as mirrored:
        yield mirrored


def finish(folder, options=DEFAULTS):
    with folder.owned(), tracking.mirror(folder, options):
        folder.update(status="finished")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_trials_share_the_sender_and_nest_under_their_groups(project, store, new_run):
    def trial(folder):
        finish(folder)
        assert psutil.Process().children() == []

    comparison, sweep = project / "runs/c", project / "runs/c/sgd"
    write_group(comparison, "comparison.json")
    write_group(sweep, overrides=["seed=0,1"])
    trials = [new_run(f"c/sgd/{index}") for index in range(3)]
    tracking.preload(DEFAULTS)
    with group_mirror(comparison) as outer:
        with group_mirror(sweep) as inner:
            forks = multiprocessing.get_context("fork")
            workers = [forks.Process(target=trial, args=(folder,)) for folder in trials]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
            assert [worker.exitcode for worker in workers] == [0] * 3
            write_group(sweep, status="finished", winner="3", objective=0.5)
        write_group(comparison, "comparison.json", status="interrupted")
    parent = store.get_run(inner.run_id)
    assert (parent.info.status, parent.data.metrics) == ("FINISHED", {"objective": 0.5})
    assert (parent.data.params, parent.data.tags["pipeline.winner"]) == ({"seed": "0,1"}, "3")
    assert store.get_parent_run(inner.run_id).info.status == "KILLED"
    assert store.get_parent_run(inner.run_id).info.run_id == outer.run_id
    query = f"tags.mlflow.parentRunId = '{inner.run_id}' and status = 'FINISHED'"
    assert len(store.search_runs([parent.info.experiment_id], query)) == 3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_several_processes_on_a_new_store_share_one_experiment(project, new_run):
    from pipeline.store.tracking import address as environment
    from pipeline.store.tracking import service
    from pipeline.store.tracking.sender import Sender

    uri = f"sqlite:///{project}/new/mlflow.db"
    forks = multiprocessing.get_context("fork")
    together = forks.Barrier(4)

    def send(folder):
        tracked = TrackedFolder(folder.path)
        tracked.note_destination(TrackingOptions(uri=uri, experiment="crowded"))
        environment.adopt(dict(os.environ))
        together.wait()
        assert service._attempt(uri, Sender(tracked, uri).finish) is None

    folders = [new_run(str(index), status="finished") for index in range(4)]
    workers = [forks.Process(target=send, args=(folder,)) for folder in folders]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 4
    with closing(sqlite3.connect(project / "new/mlflow.db")) as database:
        query = "select e.name, status from runs join experiments e using (experiment_id)"
        assert database.execute(query).fetchall() == [("crowded", "FINISHED")] * 4


def test_a_stack_of_trials_that_end_together_arrives_whole(
    project, store, new_run, log_steps, capsys
):
    write_group(sweep := project / "runs/sweep")
    with group_mirror(sweep) as group:
        with ExitStack() as stack:
            for index in range(16):  # MLflow has 15 connections.
                trial = new_run(f"sweep/{index}", status="finished")
                stack.enter_context(tracking.mirror(trial, DEFAULTS, active=False))
                log_steps(trial, [index + 1])
        write_group(sweep, status="finished")
    assert capsys.readouterr().err == ""
    query = f"tags.mlflow.parentRunId = '{group.run_id}' and status = 'FINISHED'"
    runs = store.search_runs([store.get_run(group.run_id).info.experiment_id], query)
    losses = sorted((run.data.metrics["train/loss"] for run in runs), reverse=True)
    assert losses == [1 / step for step in range(1, 17)]


def test_a_worker_uses_the_sweeps_sender_never_imports_mlflow_and_leaves_no_process(
    project, store, new_run
):
    script = (
        "import os, psutil, sys\n"
        "from pipeline.store import tracking\n"
        "from pipeline.core.plugin.config import TrackingOptions\n"
        "from pipeline.store.folder import RunFolder\n"
        "tracking.warm_up(TrackingOptions())\n"
        "with tracking.mirror(RunFolder('runs/sweep/0'), TrackingOptions()): pass\n"
        "assert psutil.Process().children() == []\n"
        "del os.environ[tracking.link.SHARED]\n"
        "tracking.preload(TrackingOptions())\n"
        "assert 'mlflow' not in sys.modules\n"
        "print(*(child.pid for child in psutil.Process().children()))\n"
    )
    write_group(project / "runs/sweep")
    trial = new_run("sweep/0", status="finished")
    with group_mirror(project / "runs/sweep"):
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert not psutil.pid_exists(int(done.stdout))
    assert store.get_run(trial.read_result().run_id).info.status == "FINISHED"


def test_a_slurm_job_on_another_host_leaves_sqlite_to_sync(store, new_run, cli, monkeypatch):
    folder = new_run()
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_SUBMIT_HOST", "login-1.cluster")
        finish(folder)
    assert folder.read_result().run_id is None
    assert "pipeline sync runs/one" in tracking.where(folder, DEFAULTS)
    assert cli("sync").out == "Runs: 1 sent.\n"
    assert store.get_run(folder.read_result().run_id).info.status == "FINISHED"


@pytest.mark.parametrize("status", ["running", "interrupted"])
def test_a_trial_on_another_host_leaves_sqlite_to_the_sweep(
    status, project, store, new_run, monkeypatch
):
    sweep = project / "runs/sweep"
    write_group(sweep, status=status)
    trial = new_run("sweep/0")
    with group_mirror(sweep) as group:
        with monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "node-7")
            finish(trial)
        assert trial.read_result().run_id is None
        write_group(sweep, status="finished")
    assert store.get_parent_run(trial.read_result().run_id).info.run_id == group.run_id


def test_sync_sends_killed_runs_and_spares_live_ones(store, new_run, log_steps, history, cli):
    dead, live = new_run("dead"), new_run("live")
    log_steps(dead, [1, 2])
    with dead.journal_file.open("a") as journal:
        journal.write('{"step": 3, "ti')
    with live.owned():
        outcome = cli("sync")
    assert "pipeline resume runs/dead" in outcome.out
    assert "1 sent, 1 still running" in outcome.out
    assert (live.read_result().status, live.read_result().run_id) == ("running", None)
    result = dead.read_result()
    assert (result.status, store.get_run(result.run_id).info.status) == ("failed", "FAILED")
    assert (result.failure_kind, result.is_done) == ("killed", False)
    assert store.get_run(result.run_id).data.tags["pipeline.failure_kind"] == "killed"
    assert history(store, dead) == [(1, 1), (2, 0.5)]


def test_sync_goes_on_past_a_damaged_run_and_restores_a_deleted_one(store, new_run, cli):
    new_run("damaged").result_file.write_text("{")
    deleted = new_run("deleted")
    finish(deleted)
    store.delete_run(deleted.read_result().run_id)
    deleted.update(steps=5)
    outcome = cli("sync")
    assert (outcome.code, outcome.out) == (1, "Runs: 1 sent.\n")
    assert "runs/damaged/result.json is damaged" in outcome.err
    assert store.get_run(deleted.read_result().run_id).info.lifecycle_stage == "active"


def test_sync_asks_about_delivered_runs_together_and_singles_out_a_damaged_one(
    store, new_run, log_steps, cli, monkeypatch
):
    folders = [new_run(str(index), status="finished") for index in range(3)]
    for folder in folders:
        log_steps(folder, [1])
    assert cli("sync").out == "Runs: 3 sent.\n"
    actions, ask = [], link.SenderLink.ask

    def noting(self, action):
        actions.append(action)
        return ask(self, action)

    monkeypatch.setattr(link.SenderLink, "ask", noting)
    monkeypatch.setattr(mirroring, "RUNS_PER_SEARCH", 2)
    assert (cli("sync").out, actions) == ("Runs: 3 up to date.\n", [])
    run_id = folders[2].read_result().run_id
    with closing(sqlite3.connect(sqlite_file(store.tracking_uri))) as database, database:
        for table in ("metrics", "latest_metrics"):
            database.execute(f"delete from {table} where run_uuid = ?", [run_id])
    assert (cli("sync").out, actions) == ("Runs: 1 sent, 2 up to date.\n", ["check", "finish"])
    assert store.get_run(run_id).data.metrics == {"train/loss": 1}


def test_a_store_that_moved_with_its_runs_is_followed(project, new_run, cli, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    folder = new_run()
    finish(folder)
    folder.update(status="interrupted")
    run_id = folder.read_result().run_id
    (project / "runs").rename(project / "archive")
    assert cli("sync", project / "archive").out == "Runs: 1 sent.\n"
    with closing(sqlite3.connect(project / "archive/mlflow.db")) as database:
        rows = database.execute("select run_uuid, status from runs").fetchall()
    assert rows == [(run_id, "KILLED")]


@pytest.mark.parametrize("command", ["sync", "ui"])
def test_an_empty_project_is_told_how_to_start(command, cli, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    outcome = cli(command)
    assert outcome.code == 2
    assert "pipeline train" in outcome.err
