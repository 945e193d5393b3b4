"""A real MLflow server, behind a network that fails."""

import base64
import json
import time
from collections import Counter
from pathlib import Path

import mlflow
import pytest

from pipeline.core.plugin.config import TrackingOptions
from pipeline.store import tracking
from pipeline.store.folder import RunFolder

DEFAULTS = TrackingOptions()
LOSSES = [(step, 1 / step) for step in range(1, 5)]


@pytest.mark.parametrize("lost", ["from the start", "midway"])
def test_a_dead_server_costs_one_warning_and_sync_delivers_the_rest(
    lost, network, server, new_run, log_steps, history, wait_until, cli, capsys
):
    folder = new_run()
    if lost == "from the start":
        network.down()
    with tracking.mirror(folder, DEFAULTS):
        log_steps(folder, [1, 2])
        if lost == "midway":
            wait_until(lambda: history(server, folder))
            network.down()
        log_steps(folder, [3, 4])
        folder.update(status="finished")
    (warning,) = capsys.readouterr().err.splitlines()
    assert "Connection refused" in warning
    assert "pipeline sync runs/one" in warning
    assert "pipeline sync" in tracking.where(folder, DEFAULTS)
    assert (folder.read_result().run_id is None) == (lost == "from the start")
    assert cli("sync").code == 1

    network.up()
    assert cli("sync").out == "Runs: 1 sent.\n"
    run_id = folder.read_result().run_id
    assert history(server, folder) == LOSSES
    assert server.get_run(run_id).info.status == "FINISHED"
    uploaded = Path(server.download_artifacts(run_id, "result.json"))
    assert json.loads(uploaded.read_text())["run_id"] == run_id
    assert tracking.where(folder, DEFAULTS).endswith(f"/runs/{run_id}")
    network.requests.clear()
    assert cli("sync", "latest").out == "Runs: 1 up to date.\n"
    assert [path for path, body in network.requests if body and "search" not in path] == []


def test_a_server_that_comes_back_is_caught_up_during_the_run(
    network, server, new_run, log_steps, history, wait_until
):
    network.down()
    folder = new_run()
    with tracking.mirror(folder, DEFAULTS):
        log_steps(folder, range(1, 5))
        network.up()
        wait_until(lambda: folder.read_result().run_id and history(server, folder) == LOSSES)


def test_a_hanging_server_is_waited_for_once(
    network, server, new_run, log_steps, history, cli, capsys, monkeypatch
):
    network.hangs = True
    folder = new_run()
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        with tracking.mirror(folder, DEFAULTS):
            log_steps(folder, range(1, 5))
            folder.update(status="finished")
    (warning,) = capsys.readouterr().err.splitlines()
    assert "timed out" in warning
    assert len(network.requests) == 1
    network.hangs = False
    assert cli("sync").code == 0
    assert history(server, folder) == LOSSES


def test_nothing_is_done_twice_when_every_kind_of_write_loses_its_answer(
    network, server, new_run, log_steps, history, cli, add_model
):
    lost = set()

    def loses_answer(path, body):
        kind = (path.rpartition("/")[2], b'"metrics"' in body)
        is_first = bool(body) and "search" not in path and kind not in lost
        lost.add(kind)
        return is_first

    network.loses_answer = loses_answer
    settings = {"exporter": {"mlflow": {"register_as": "doubler"}}}
    folder = new_run(settings=settings, status="finished", objective=0.5, data_fingerprint="f")
    folder.update(ended_at=time.time())
    log_steps(folder, range(1, 5))
    add_model(folder)
    assert any(cli("sync").code == 0 for _ in range(10))

    run_id = folder.read_result().run_id
    run = server.get_run(run_id)
    assert len(server.search_runs([run.info.experiment_id])) == 1
    batches = [json.loads(body) for path, body in network.requests if path.endswith("log-batch")]
    sent = Counter((m["key"], m["step"]) for batch in batches for m in batch.get("metrics", []))
    assert [sent["train/loss", step] for step, _ in LOSSES] == [1] * 4
    assert history(server, folder, "objective") == [(0, 0.5)]
    assert history(server, folder) == LOSSES
    assert len(run.inputs.dataset_inputs) == 1
    (output,) = run.outputs.model_outputs
    (model,) = server.search_logged_models([run.info.experiment_id])
    assert [metric.key for metric in model.metrics] == ["objective"]
    assert len(server.search_model_versions("name = 'doubler'")) == 1
    for uri in (f"runs:/{run_id}/model", f"models:/{output.model_id}", "models:/doubler/1"):
        loaded = mlflow.pyfunc.load_model(uri)
        assert (loaded.predict([2.0]), loaded.metadata.run_id) == ([4.0], run_id)


def test_a_later_export_is_added_and_a_refusing_registry_leaves_the_rest(
    network, server, new_run, cli, capsys, add_model
):
    folder = new_run(status="finished")
    tracking.update(folder, DEFAULTS)
    add_model(folder)
    network.refuses = "registered-models"
    tracking.update(folder, DEFAULTS, {"mlflow": "late"})
    assert capsys.readouterr().err.count("warning: tracking") == 1
    run = server.get_run(folder.read_result().run_id)
    assert (run.info.status, len(run.outputs.model_outputs)) == ("FINISHED", 1)
    network.refuses = None
    assert cli("sync").code == 0
    assert len(server.search_model_versions("name = 'late'")) == 1


def test_a_later_export_is_registered_in_the_default_store_with_its_figures(
    project, new_run, history, capsys, monkeypatch, add_model
):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    folder = new_run(status="finished", objective=0.5, ended_at=time.time())
    tracking.update(folder, DEFAULTS)
    add_model(folder)
    tracking.update(folder, DEFAULTS, {"mlflow": "local"})
    assert "tracking is behind" not in capsys.readouterr().err
    client = mlflow.MlflowClient(f"sqlite:///{project}/runs/mlflow.db")
    model = client.get_logged_model(client.get_model_version("local", 1).source.split("/")[-1])
    assert [(metric.key, metric.value) for metric in model.metrics] == [("objective", 0.5)]
    assert history(client, folder, "objective") == [(0, 0.5)]


def test_credentials_are_used_but_never_stored_or_shown(
    project, network, server, new_run, cli, capsys, monkeypatch
):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    network.authorization = "Basic " + base64.b64encode(b"ann:hunter2").decode()
    uri = network.uri.replace("://", "://ann:hunter2@")
    folder = new_run(status="finished")
    network.refuses = "/"
    with tracking.mirror(folder, TrackingOptions(uri=uri)):
        pass
    network.refuses = None
    refused, accepted = capsys.readouterr().err + cli("sync").err, cli("sync", "--uri", uri)
    assert "401" in refused
    assert accepted.code == 0

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with tracking.mirror(folder, TrackingOptions(uri=network.uri)):
        folder.update(status="interrupted")
    run = server.get_run(folder.read_result().run_id)
    assert run.info.status == "KILLED"
    files = [file.read_text() for file in project.rglob("*") if file.is_file()]
    shown = [refused, accepted.out, cli("ui").out, tracking.where(folder, DEFAULTS), str(run)]
    assert "hunter2" not in "".join(files + shown)


def test_sync_reads_a_password_from_the_variable_that_the_run_names(
    network, new_run, cli, monkeypatch
):
    network.authorization = "Basic " + base64.b64encode(b"ann:hunter2").decode()
    uri = network.uri.replace("://", "://ann:${oc.env:PASSWORD}@")
    new_run(status="finished", settings={"tracking": {"uri": uri}})
    monkeypatch.setenv("PASSWORD", "hunter2")
    assert cli("sync").out == "Runs: 1 sent.\n"
    assert cli("sync").out == "Runs: 1 up to date.\n"


def test_sync_moves_a_run_to_another_store(network, server, new_run, log_steps, history, cli):
    folder = new_run(status="finished")
    log_steps(folder, range(1, 5))
    tracking.update(folder, TrackingOptions(uri="nonsense://store"))
    assert cli("sync", "--uri", network.uri).code == 1
    assert cli("sync", "--move", "--uri", network.uri).code == 0
    assert history(server, folder) == LOSSES


@pytest.mark.parametrize("uri", ["sqlite:///notes.txt", "nonsense://store", "localhost:5000"])
def test_an_unusable_store_costs_one_warning_and_is_left_as_it_was(uri, new_run, capsys):
    Path("notes.txt").write_text("not a database\n" * 99)
    with tracking.mirror(new_run(), TrackingOptions(uri=uri)):
        pass
    (warning,) = capsys.readouterr().err.splitlines()
    assert uri.rpartition("/")[2] in warning
    assert Path("notes.txt").read_text() == "not a database\n" * 99


def test_a_sweep_in_an_outage_warns_once_and_is_nested_by_a_later_sync(
    project, network, server, new_run, cli, capsys
):
    network.down()
    sweep = project / "runs/sweep"
    trials = [new_run(f"sweep/{index}", status="finished") for index in range(2)]
    (sweep / "sweep.json").write_text('{"format": 1, "status": "finished", "run_id": null}')
    with RunFolder(sweep).owned(), tracking.mirror_group(sweep, DEFAULTS) as group:
        for trial in trials:
            with tracking.mirror(trial, DEFAULTS):
                pass
    assert group.run_id is None
    assert capsys.readouterr().err.count("warning") == 1
    network.up()
    assert cli("sync").out == "Runs: 3 sent.\n"
    parent = json.loads((sweep / "sweep.json").read_text())["run_id"]
    for trial in trials:
        assert server.get_parent_run(trial.read_result().run_id).info.run_id == parent


def test_asynchronous_logging_hides_no_outage(
    network, server, new_run, log_steps, history, cli, capsys, monkeypatch
):
    monkeypatch.setenv("MLFLOW_ENABLE_ASYNC_LOGGING", "true")
    folder = new_run(status="finished")
    log_steps(folder, range(1, 5))
    network.refuses = "log-batch"
    tracking.update(folder, DEFAULTS)
    assert "tracking is behind" in capsys.readouterr().err
    network.refuses = None
    assert cli("sync").out == "Runs: 1 sent.\n"
    assert history(server, folder) == LOSSES


def test_an_upload_may_take_longer_than_other_requests(
    network, server, new_run, capsys, monkeypatch
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "5")
    network.upload_delays = [6]
    folder = new_run(status="finished")
    tracking.update(folder, DEFAULTS)
    assert (capsys.readouterr().err, network.upload_delays) == ("", [])
    files = server.list_artifacts(folder.read_result().run_id)
    assert {file.path for file in files} == {"config.yaml", "result.json"}
