"""Whole commands, as MLflow sees them."""

import json
import re
import signal
import subprocess
import urllib.request
from pathlib import Path

import mlflow
import psutil
import pytest

from pipeline.store.folder import RunFolder
from pipeline.store.journal import read_history
from pipeline.store.locate import find_folder, find_run

SMALL = ("model=linear", "trainer.max_epochs=2", "tracking.log_every_n_steps=5")
PLUGIN = """
import os, signal
import pytest
from pipeline import Monitor, MonitorSpec, hookimpl

class Meddler(Monitor):
    def on_step(self, report):
        if report.step == 15:
            {}

class Spec(MonitorSpec):
    def build(self, context):
        return Meddler()

@hookimpl
def pipeline_components():
    return {{"meddler": Spec}}
"""


def at_step_15(code):
    Path("plugins").mkdir()
    Path("plugins/meddler.py").write_text(PLUGIN.format(code))
    return "+monitor=meddler"


def assert_mirrored(client, folder, history):
    journal = read_history(folder.journal_file)
    assert {"train/loss", "validation/loss", "test/accuracy"} <= journal.keys()
    assert {key: history(client, folder, key) for key in journal} == journal
    assert client.get_run(folder.read_result().run_id).info.status == "FINISHED"


def test_a_run_trains_and_exports_in_an_outage_and_sync_registers_its_model(
    network, server, history, cli
):
    network.down()
    outcome = cli("train", *SMALL, "exporter=[mlflow]", "exporter.mlflow.register_as=delayed")
    assert outcome.code == 0
    (warning,) = outcome.err.splitlines()
    assert "pipeline sync" in warning
    network.up()
    assert cli("sync").code == 0
    folder = find_run("latest")
    assert_mirrored(server, folder, history)
    model = mlflow.pyfunc.load_model("models:/delayed/1")
    assert model.metadata.run_id == folder.read_result().run_id


def test_sigterm_marks_the_run_killed_and_a_resume_completes_it(store, history, cli):
    meddler = at_step_15("os.kill(os.getpid(), signal.SIGTERM)")
    assert cli("train", *SMALL, "exporter=[]", meddler).code == 143
    folder = find_run("latest")
    run_id = folder.read_result().run_id
    assert store.get_run(run_id).info.status == "KILLED"
    assert cli("resume", "latest").code == 0
    assert folder.read_result().run_id == run_id
    assert_mirrored(store, folder, history)


def test_a_direct_call_lands_in_the_run_and_an_exception_marks_it_failed(store, cli):
    meddler = at_step_15("import mlflow; mlflow.log_metric('mine', 7); raise KeyError('lost')")
    assert cli("train", *SMALL, "exporter=[]", meddler).code == 1
    folder = find_run("latest")
    run = store.get_run(folder.read_result().run_id)
    assert (run.info.status, run.data.metrics["mine"]) == ("FAILED", 7)
    assert run.data.tags["pipeline.error"] == "KeyError: 'lost'"
    copy = store.download_artifacts(run.info.run_id, folder.traceback_file.name)
    assert "meddler.py" in Path(copy).read_text()


def test_a_sweep_arrives_with_its_ranking_and_report_and_no_secret(
    project, store, cli, monkeypatch
):
    monkeypatch.setenv("TOKEN", "made-up-token")
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@b"]
    Path("notes.txt").write_text("nothing yet")
    for command in (["init"], ["add", "notes.txt"], ["commit", "-m", "first"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    Path("notes.txt").write_text("TOKEN=made-up-token")
    secrets = ["+tracking.tags.key=${oc.env:TOKEN}", "tracking.run_name=${oc.env:TOKEN}"]
    secrets.append("+tracking.tags.url='https://ann:made-up-password@host/data'")
    secrets.append("tracking.upload_git_diff=true")
    assert (
        cli(
            "train", "-m", "seed=0", "model=linear", "trainer.max_steps=1", "exporter=[]", *secrets
        ).code
        == 0
    )
    parent = RunFolder(find_folder("latest")).read_state().run_id
    assert {"ranking.csv", "report.html"} <= {file.path for file in store.list_artifacts(parent)}
    for folder in (find_folder("latest"), find_run("latest").path):
        run = store.get_run(RunFolder(folder).read_state().run_id)
        assert run.data.tags["key"] == "${oc.env:TOKEN}"
        copies = Path(store.download_artifacts(run.info.run_id, ""))
        assert "+TOKEN=${oc.env:TOKEN}" in (copies / "provenance/git.diff").read_text()
        files = [folder / "tracking.json", *(f for f in copies.rglob("*") if f.is_file())]
        assert b"made-up" not in b"".join([str(run).encode(), *map(Path.read_bytes, files)])


@pytest.mark.service
def test_ui_serves_the_run_and_its_files_and_leaves_no_process(new_run, cli, spawn):
    folder = new_run(status="finished")
    assert cli("sync").code == 0
    run_id = folder.read_result().run_id
    ui = spawn("ui", "latest", "--port", 0)
    ui.wait_until(lambda: run_id in ui.output)
    site = re.search(r"http://127.0.0.1:\d+", ui.output)[0]
    with urllib.request.urlopen(f"{site}/get-artifact?run_uuid={run_id}&path=result.json") as page:
        assert json.load(page)["run_id"] == run_id
    servers = psutil.Process(ui.pid).children(recursive=True)
    ui.send(signal.SIGTERM)
    assert ui.wait() == 143
    assert psutil.wait_procs(servers, timeout=60)[1] == []
