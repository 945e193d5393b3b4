"""Servers that take less than today's: a real MLflow 2, and stand-ins for Databricks' rules."""

import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pytest
from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

import pipeline
from pipeline.core.errors import RunError
from pipeline.core.plugin.config import TrackingOptions
from pipeline.store import tracking
from pipeline.store.tracking import address, artifacts, sender, versions
from pipeline.store.tracking.tracked import TrackedFolder

REGISTERED = {"exporter": {"mlflow": {"register_as": "doubler"}}}


@pytest.fixture
def old_server(mlflow_server, project, monkeypatch):
    programs = Path(sys.prefix, "mlflow2/bin")
    assert programs.is_dir(), "MLflow 2 is missing. Run .ci/servers."
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    store = "--backend-store-uri=sqlite:///server.db"
    with mlflow_server(store, python=programs / "python", PATH=path) as port:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        client = MlflowClient()
        client.search_experiments()  # It listens before its worker has started.
        yield client


@pytest.mark.service
def test_a_2x_server_gets_the_model_and_keeps_each_registered_version(
    old_server, new_run, add_model, cli, capsys
):
    def stored(place):
        store = get_artifact_repository(old_server.get_run(run_id).info.artifact_uri)
        return {file.path.rpartition("/")[2] for file in store.list_artifacts(place)}

    folder = new_run(settings=REGISTERED, status="finished")
    add_model(folder)
    export = folder.path / "export/final/mlflow"
    with folder.inventory.recording():
        (export / "only_at_first.txt").write_text("first")
    tracking.update(folder, TrackingOptions())
    assert "tracking is behind" not in capsys.readouterr().err
    run_id = folder.read_result().run_id
    first = mlflow.pyfunc.load_model(f"runs:/{run_id}/model")
    assert first.predict([1.5]) == [3]
    (listed,) = json.loads(old_server.get_run(run_id).data.tags["mlflow.log-model.history"])
    assert listed["artifact_path"] == "model"
    outcome = cli("sync")
    assert "1 up to date" in outcome.out, outcome.err

    shutil.rmtree(export)
    add_model(folder)
    tracking.update(folder, TrackingOptions())
    second = mlflow.pyfunc.load_model(f"runs:/{run_id}/model")
    assert "only_at_first.txt" not in stored("model")
    versions = [mlflow.pyfunc.load_model(f"models:/doubler/{number}") for number in (1, 2)]
    uuids = [model.metadata.model_uuid for model in (first, second, *versions)]
    assert uuids[2:] == uuids[:2]
    assert uuids[0] != uuids[1]

    location = old_server.get_run(run_id).info.artifact_uri
    get_artifact_repository(location).delete_artifacts("model/MLmodel")
    assert "1 sent" in cli("sync").out
    assert "MLmodel" in stored("model")
    assert len(old_server.search_model_versions("name = 'doubler'")) == 2
    assert cli("remove", folder.path, "--yes").code == 0
    assert old_server.get_run(run_id).info.lifecycle_stage == "deleted"


def test_models_are_logged_and_registered_once_with_no_filter_on_a_run(
    store, new_run, add_model, monkeypatch
):
    for name in ("search_model_versions", "search_logged_models"):
        search = getattr(store, name)

        def refusing(*arguments, search=search, **options):
            assert "run_id" not in repr((arguments, options))
            return search(*arguments, **options)

        monkeypatch.setattr(store, name, refusing)
    monkeypatch.setattr(artifacts, "is_databricks", lambda uri: True)
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
    folder = new_run(settings={"exporter": {"mlflow": {"register_as": "main.models.doubler"}}})
    add_model(folder)
    tracked = TrackedFolder(folder.path)
    tracked.note_destination(TrackingOptions())
    experiment = store.create_experiment("no filters", str(Path("theirs").absolute()))
    run_id = store.create_run(experiment).info.run_id
    models = [artifacts.upload(store, store.get_run(run_id), tracked, {}) for _ in range(2)]
    assert models[0].model_id == models[1].model_id
    for model in models:
        versions.register_if_asked(store, store.get_run(run_id), tracked, model)
    assert len(store.search_model_versions("name = 'main.models.doubler'")) == 1
    monkeypatch.setattr(store, "_registry_uri", "databricks-uc")
    artifacts.delete_copies(store, store.get_run(run_id))
    assert store.get_logged_model(models[0].model_id).status == "READY"


class Workspace(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/api/2.0/preview/scim/v2/Me" else 404)
        self.end_headers()
        self.wfile.write(b'{"userName": "ann@example.com"}')

    def log_message(self, *_):
        pass


def test_on_databricks_an_experiment_lies_in_the_users_own_folder(monkeypatch):
    def experiment(name):
        return SimpleNamespace(experiment_id=name, lifecycle_stage="active")

    client = SimpleNamespace(tracking_uri="databricks", get_experiment_by_name=experiment)
    with HTTPServer(("127.0.0.1", 0), Workspace) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("DATABRICKS_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("DATABRICKS_TOKEN", "made-up-token")
        monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
        found = [sender._experiment_id(client, name) for name in ("churn", "/Shared/churn")]
        server.shutdown()
    assert found == ["/Users/ann@example.com/churn", "/Shared/churn"]


def test_a_path_that_sqlalchemy_2_0_would_misread_is_refused(project, monkeypatch):
    monkeypatch.setattr(sender, "version", lambda name: "2.0.30")
    monkeypatch.setattr(sender.compat, "disable_database_retries", lambda: None)
    with pytest.raises(RunError, match=r"needs SQLAlchemy 2\.1"):
        sender.connect(address.sqlite_uri(project / "100%/mlflow.db"))
    assert list(project.iterdir()) == []


@pytest.mark.service
@pytest.mark.parametrize("kind", ["old_server", "network"])
def test_a_promoted_model_works_on_a_machine_that_has_only_the_server(
    kind, request, cli, monkeypatch, tmp_path_factory
):
    request.getfixturevalue(kind)
    quick = ["trainer=stacked", "exporter=[]", "model.hidden=[8]", "optimizer.lr=0.02"]
    poor, good = (pipeline.train([*quick, f"trainer.max_steps={steps}"]) for steps in (1, 30))
    assert pipeline.promote(poor, "digits@champion").version == 1
    assert pipeline.promote(good, "digits@champion").comparison.rows == 180
    rows = np.load(good.path / "sample.npy")
    expected = good.predict(rows)

    monkeypatch.chdir(tmp_path_factory.mktemp("empty"))
    model = "models:/digits@champion"
    served = mlflow.pyfunc.load_model(model).predict(rows)
    assert served["prediction"].tolist() == expected["prediction"].tolist()
    assert pipeline.load(model).predict(rows).equals(expected)
    assert cli("promote", "models:/digits/1", "digits@champion").code == 1
    for command in (
        ["eval", model],
        ["export", model, "exporter=[torch]"],
        ["report", model],
        ["rerun", model, "hydra.run.dir=runs/again"],
        ["fork", model, "--at", "20", "hydra.run.dir=runs/fork"],
        ["sync"],
    ):
        outcome = cli(*command)
        assert (outcome.code, "behind" in outcome.err) == (0, False), outcome
    for name in ("again", "fork"):
        assert pipeline.load(name).metrics["test"] == pytest.approx(good.metrics["test"])
    client = MlflowClient()
    experiment = client.get_run(good.run_id).info.experiment_id
    (scored,) = client.search_runs([experiment], f"tags.`mlflow.parentRunId` = '{good.run_id}'")
    assert scored.data.metrics["test/accuracy"] == good.metrics["test"]["accuracy"]
