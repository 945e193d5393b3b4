"""The private names of MLflow that we rely on. Importing this does not import MLflow."""

import functools
import os
import sqlite3
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.core.machine import with_variables

# MLflow's public functions for these settings all call the store, which may be down.
_FLUENT = "mlflow.tracking.fluent"
_SETTINGS = (
    (_FLUENT, "_active_experiment_id"),
    ("mlflow.tracking._tracking_service.utils", "_tracking_uri"),
)
OWN_EXPERIMENT_TAG = "pipeline.artifacts_beside_store"
# Experiments of format 1 lack the tag, but share their artifact root with the Default experiment.
_OLD_ROOTS = """
    SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location != ? AND (
        experiment_id IN (SELECT experiment_id FROM experiment_tags WHERE key = ?)
        OR artifact_location LIKE '%artifacts'
        AND (artifact_location LIKE 'file:%' OR artifact_location NOT LIKE '%://%')
        AND artifact_location || '/0' IN (SELECT artifact_location FROM experiments))
"""
_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


@contextmanager
def active_run(uri: str, run_id: str | None, experiment_id: str | None = None) -> Iterator[None]:
    """Points `mlflow.log_*` at a run, which MLflow takes from the environment at the first call.

    The caller's own environment, tracking URI and active runs are put back afterwards.
    """
    variables = {"MLFLOW_TRACKING_URI": uri, "MLFLOW_RUN_ID": run_id}
    if run_id and experiment_id:  # MLflow shows a child only in its parent's experiment.
        variables |= {"MLFLOW_EXPERIMENT_ID": experiment_id, "MLFLOW_EXPERIMENT_NAME": None}
    with with_variables(variables), ExitStack() as restore:
        for module, name in _SETTINGS:
            restore.callback(_swap_setting, module, name, _swap_setting(module, name, None))
        # Left active, the run would take the next run's calls and be marked FINISHED at exit.
        restore.callback(_swap_active_runs, _swap_active_runs([]))
        if run_id and _FLUENT in sys.modules:
            _nest_under(run_id, restore, sys.modules[_FLUENT])
        elif run_id:
            finder = _AfterImport(_FLUENT, functools.partial(_nest_under, run_id, restore))
            sys.meta_path.insert(0, finder)
            restore.callback(sys.meta_path.remove, finder)
        yield


def _nest_under(run_id: str, restore: ExitStack, fluent: ModuleType) -> None:
    """Makes `start_run(nested=True)` start a child of the run, until `restore` closes.

    MLflow would take the run in the environment as the nested one. Activating it beforehand would
    make a plain `start_run()` fail. So this is a hack: when `start_run` looks for active runs, it
    reads the caller's `nested` argument, and activates the run only for a nested call.
    """
    stack = fluent._active_run_stack
    get_runs = stack.get

    def get_runs_with_parent() -> Any:
        runs, caller = get_runs(), sys._getframe(1)
        if not runs and caller.f_code.co_name == "start_run" and caller.f_locals.get("nested"):
            os.environ.pop("MLFLOW_RUN_ID", None)
            fluent.start_run(run_id)
        return runs

    stack.get = get_runs_with_parent
    restore.callback(setattr, stack, "get", get_runs)


class _AfterImport:
    """Calls a function on a module as soon as the user's code has imported it."""

    def __init__(self, name: str, call: Callable[[ModuleType], None]) -> None:
        self._name, self._call = name, call

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            self._call(module)

        spec.loader.exec_module = execute_and_call
        found: ModuleSpec = spec
        return found


def _swap_setting(module: str, name: str, value: object) -> object:
    old = getattr(sys.modules.get(module), name, None)
    if module in sys.modules:
        setattr(sys.modules[module], name, value)
    return old


def _swap_active_runs(runs: list[Any]) -> list[Any]:
    stack = getattr(sys.modules.get(_FLUENT), "_active_run_stack", None)
    if stack is None:
        return []
    old = list(stack.get())
    stack.get()[:] = runs
    return old


def disable_database_retries() -> None:
    """Stops MLflow from retrying a database for 100 s. Only the sender's process calls this."""
    from mlflow.store.db import utils

    utils.MAX_RETRY_COUNT = 1


def write_database(file: Path, artifact_root: str) -> None:
    file.write_bytes(blank_database())
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE experiments SET artifact_location = ?", [f"{artifact_root}/0"])


@functools.cache
def blank_database() -> bytes:
    """Returns an empty SQLite store. It is made in memory, since MLflow cannot open a file whose
    migration was interrupted."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    # With a remote root, it makes no folder.
    engine: Any = SqlAlchemyStore("sqlite:///:memory:", "mlflow-artifacts:/").engine
    with engine.connect() as connection:
        content: bytes = connection.connection.driver_connection.serialize()
    engine.dispose()
    return content


def close_connections(uri: str, artifact_root: str) -> None:
    """Closes the connections that MLflow keeps to a database."""
    from mlflow import MlflowClient
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    SqlAlchemyStore(uri, artifact_root).engine.dispose()
    # In MLflow 3.1 a new registry store has its own engine, so this asks for the cached one.
    MlflowClient(uri, uri)._get_registry_client().store.engine.dispose()


def uses_unity_catalog(client: Any) -> bool:
    return str(client._registry_uri).partition(":")[0] in ("databricks-uc", "uc")


def databricks_user(uri: str) -> str:
    """Returns the name of the user whose credentials MLflow has for this workspace."""
    from mlflow.utils.databricks_utils import get_databricks_host_creds
    from mlflow.utils.rest_utils import http_request_safe

    answer = http_request_safe(get_databricks_host_creds(uri), "/api/2.0/preview/scim/v2/Me", "GET")
    return str(answer.json()["userName"])


def local_path(location: str) -> Path | None:
    """Returns the folder that an artifact location names, or None if it is remote."""
    from mlflow.utils.file_utils import local_file_uri_to_path
    from mlflow.utils.uri import is_local_uri

    is_local = is_local_uri(location, is_tracking_or_registry_uri=False)
    return Path(local_file_uri_to_path(location)) if is_local else None


def move_artifact_root(database: Path, root: str) -> None:
    """Points a SQLite store that has moved at the artifacts that came with it.

    MLflow stores absolute locations, and has no call that changes them.
    """
    with closing(sqlite3.connect(database, timeout=20)) as connection, connection:
        old_roots = connection.execute(_OLD_ROOTS, [root, OWN_EXPERIMENT_TAG]).fetchall()
        for (old,), (table, column) in product(old_roots, _LOCATIONS):
            connection.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": old, "new": root},
            )


def read_aliases(database: Path) -> dict[str, int]:
    """Returns the versions by NAME@ALIAS, sooner than MLflow could be imported.

    It returns none if the file cannot be read in this way.
    """
    query = "SELECT name || '@' || alias, version FROM registered_model_aliases"
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", 20, uri=True)) as connection:
            return {target: int(version) for target, version in connection.execute(query)}
    except sqlite3.Error:
        return {}


def system_monitors() -> list[Any]:
    """Returns MLflow's own collectors, so that the metrics have the names that its UI expects."""
    from mlflow.system_metrics.metrics.cpu_monitor import CPUMonitor
    from mlflow.system_metrics.metrics.gpu_monitor import GPUMonitor

    try:
        return [CPUMonitor(), GPUMonitor()]
    except (ImportError, RuntimeError):  # No nvidia-ml-py, or no GPU.
        return [CPUMonitor()]
