"""Each of these fails if MLflow renames something private that we use."""

import importlib
import socket
import sys
import time
from types import SimpleNamespace

import mlflow
import pytest
from mlflow.store.db import utils

from pipeline.core.compat import mlflow as compat
from pipeline.store.inventory import Inventory
from pipeline.store.journal import read_history
from pipeline.store.tracking.service import SystemSampler


def test_the_users_tracking_uri_and_experiment_are_set_aside_and_put_back(store, monkeypatch):
    fluent = mlflow.tracking.fluent
    monkeypatch.setattr(fluent, "_active_experiment_id", "77")
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", "theirs://")
    run_id = store.create_run("0").info.run_id
    with compat.active_run(store.tracking_uri, run_id):
        mlflow.log_param("a", 1)
    assert store.get_run(run_id).data.params == {"a": "1"}
    assert (mlflow.get_tracking_uri(), fluent._active_experiment_id) == ("theirs://", "77")
    assert mlflow.active_run() is None


def test_a_run_nests_though_mlflow_is_first_imported_during_ours(store, monkeypatch):
    ours, name = store.create_run("0").info.run_id, "mlflow.tracking.fluent"
    # Python imports this module anew, and the rest of MLflow plays no part.
    monkeypatch.setattr(mlflow.tracking, "fluent", sys.modules[name])
    monkeypatch.delitem(sys.modules, name)
    with compat.active_run(store.tracking_uri, ours):
        fluent = importlib.import_module(name)
        with fluent.start_run(nested=True) as child:
            assert child.data.tags["mlflow.parentRunId"] == ours


def test_gpus_are_sampled_where_nvidias_library_finds_any(monkeypatch, tmp_path):
    from mlflow.system_metrics.metrics import gpu_monitor

    nvml = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByIndex=str,
        nvmlDeviceGetMemoryInfo=lambda _: SimpleNamespace(used=2e6, total=8e6),
        nvmlDeviceGetUtilizationRates=lambda _: SimpleNamespace(gpu=40),
        nvmlDeviceGetPowerUsage=lambda _: 1000,
        nvmlDeviceGetEnforcedPowerLimit=lambda _: 2000,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(gpu_monitor, "pynvml", nvml, raising=False)
    journal = tmp_path / "system.jsonl"
    SystemSampler(journal, Inventory(tmp_path)).sample()
    assert read_history(journal)["system/gpu_0_utilization_percentage"] == [(0, 40)]


def test_a_database_that_is_down_is_tried_once(monkeypatch):
    monkeypatch.setattr(utils, "MAX_RETRY_COUNT", utils.MAX_RETRY_COUNT)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("It tries again."))
    compat.disable_database_retries()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(Exception, match="refused"):
            mlflow.MlflowClient(f"postgresql+psycopg2://a@127.0.0.1:{closed.getsockname()[1]}/a")
