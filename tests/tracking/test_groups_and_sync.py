import json
import multiprocessing
import socket
import sqlite3
from contextlib import closing

import pytest

from pipeline import tracking
from pipeline.config.settings import TrackingOptions
from pipeline.tracking import link

DEFAULTS = TrackingOptions()


def write_group(path, name="sweep.json", **fields):
    path.mkdir(parents=True, exist_ok=True)
    (path / name).write_text(json.dumps({"format": 1, "status": "running"} | fields))


def finish(folder, options=DEFAULTS):
    with folder.owned(), tracking.mirror(folder, options):
        folder.update(status="finished")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_trials_share_the_sender_and_nest_under_their_groups(project, store, new_run):
    def trial(folder):
        finish(folder)
        assert link.service().address == shared

    comparison, sweep = project / "runs/c", project / "runs/c/sgd"
    write_group(comparison, "comparison.json")
    write_group(sweep, overrides=["seed=0,1"])
    trials = [new_run(f"c/sgd/{index}") for index in range(8)]
    tracking.preload(DEFAULTS)
    shared = link.service().address
    with tracking.mirror_group(comparison, DEFAULTS) as outer:
        with tracking.mirror_group(sweep, DEFAULTS) as inner:
            forks = multiprocessing.get_context("fork")
            workers = [forks.Process(target=trial, args=(folder,)) for folder in trials]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
            assert [worker.exitcode for worker in workers] == [0] * 8
            write_group(sweep, status="finished", winner="3", objective=0.5)
        write_group(comparison, "comparison.json", status="interrupted")
    parent = store.get_run(inner.run_id)
    assert (parent.info.status, parent.data.metrics) == ("FINISHED", {"objective": 0.5})
    assert (parent.data.params, parent.data.tags["pipeline.winner"]) == ({"seed": "0,1"}, "3")
    assert store.get_parent_run(inner.run_id).info.status == "KILLED"
    assert store.get_parent_run(inner.run_id).info.run_id == outer.run_id
    query = f"tags.mlflow.parentRunId = '{inner.run_id}' and status = 'FINISHED'"
    assert len(store.search_runs([parent.info.experiment_id], query)) == 8


def test_a_trial_on_another_host_leaves_sqlite_to_the_sweep(project, store, new_run, monkeypatch):
    sweep = project / "runs/sweep"
    write_group(sweep)
    trial = new_run("sweep/0")
    with tracking.mirror_group(sweep, DEFAULTS) as group:
        with monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "node-7")
            finish(trial)
        assert trial.read_result().run_id is None
        write_group(sweep, status="finished")
    assert store.get_parent_run(trial.read_result().run_id).info.run_id == group.run_id


def test_sync_settles_dead_runs_and_spares_live_ones(store, new_run, log_steps, history, cli):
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
    assert "died" in result.error
    assert history(store, dead) == [(1, 1), (2, 0.5)]


def test_sync_goes_on_past_a_damaged_run_and_lets_a_deleted_one_be(store, new_run, cli):
    new_run("damaged").result_file.write_text("{")
    deleted = new_run("deleted")
    finish(deleted)
    store.delete_run(deleted.read_result().run_id)
    deleted.update(steps=5)
    outcome = cli("sync")
    assert (outcome.code, outcome.out) == (1, "Runs: 1 sent.\n")
    assert "runs/damaged/result.json is damaged" in outcome.err


def test_a_store_that_moved_with_its_runs_is_followed(project, new_run, cli, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    folder = new_run()
    finish(folder)
    run_id = folder.update(status="interrupted").run_id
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
