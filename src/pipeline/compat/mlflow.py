"""The private names of MLflow that we rely on. Importing this does not import MLflow."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

# MLflow's public ways to change these all call the store, which may be down.
_FLUENT = "mlflow.tracking.fluent"
_SETTINGS = (
    (_FLUENT, "_active_experiment_id"),
    ("mlflow.tracking._tracking_service.utils", "_tracking_uri"),
)


@contextmanager
def active_run(uri: str, run_id: str | None) -> Iterator[None]:
    """Points `mlflow.log_*` at a run, which MLflow takes from the environment at the first call.

    The caller's own environment, tracking URI and active runs are put back afterwards.
    """
    with ExitStack() as restore:
        for name, value in (("MLFLOW_TRACKING_URI", uri), ("MLFLOW_RUN_ID", run_id)):
            restore.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        for module, name in _SETTINGS:
            restore.callback(_swap_setting, module, name, _swap_setting(module, name, None))
        # Left active, the run would take the next run's calls and be marked FINISHED at exit.
        restore.callback(_swap_active_runs, _swap_active_runs([]))
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _swap_setting(module: str, name: str, value: object) -> object:
    old = getattr(sys.modules.get(module), name, None)
    if module in sys.modules:
        setattr(sys.modules[module], name, value)
    return old


def _swap_active_runs(runs: list[Any]) -> list[Any]:
    if (stack := getattr(sys.modules.get(_FLUENT), "_active_run_stack", None)) is None:
        return []
    old = list(stack.get())
    stack.get()[:] = runs
    return old


def disable_database_retries() -> None:
    """MLflow's ten tries at a database that is down take 100 s. For the sender's process only."""
    from mlflow.store.db import utils

    utils.MAX_RETRY_COUNT = 1


def blank_database(artifact_root: str) -> bytes:
    """A new SQLite store, made in memory: MLflow cannot open a file that it half migrated."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    engine: Any = SqlAlchemyStore("sqlite:///:memory:", artifact_root).engine
    with engine.connect() as connection:
        content: bytes = connection.connection.driver_connection.serialize()
    engine.dispose()
    return content


def close_connections(uri: str, artifact_root: str) -> None:
    """Closes the connections that MLflow keeps to a database."""
    from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as Registry
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    SqlAlchemyStore(uri, artifact_root).engine.dispose()
    Registry(uri).engine.dispose()
