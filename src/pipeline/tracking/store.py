"""Opens an MLflow store. Only the sender's process imports this."""

import functools
import threading
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient, MlflowException

from pipeline.errors import RunError
from pipeline.record.files import replacing
from pipeline.tracking import address

_opening = threading.RLock()
_inodes: dict[Path, int] = {}


def prepare(uri: str) -> None:
    """Does the slow part of `connect` and leaves nothing on disk, since no run may follow."""
    database = address.sqlite_file(uri)
    if database and not _holds_data(database):
        with _opening:
            _blank_database(address.artifact_root(uri))
    else:
        connect(uri).get_experiment_by_name("Default")


def connect(uri: str) -> MlflowClient:
    with _opening:
        if not address.is_http(uri):
            from mlflow.store.db import utils

            utils.MAX_RETRY_COUNT = 1  # Its ten tries at a database that is down take 100 s.
        if database := address.sqlite_file(uri):
            if not _holds_data(database):
                _create(database, address.artifact_root(uri))
            _reconnect_if_replaced(uri, database)
        return MlflowClient(uri)


def experiment_id(client: MlflowClient, name: str) -> str:
    if (experiment := client.get_experiment_by_name(name)) is None:
        # The tag opens the UI on runs rather than on traces.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        try:
            return client.create_experiment(name, address.artifact_root(client.tracking_uri), tags)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            return experiment_id(client, name)
    if experiment.lifecycle_stage == "deleted":
        raise RunError(
            f"the experiment '{name}' was deleted; restore it with "
            f"`mlflow experiments restore -x {experiment.experiment_id}`"
        )
    return str(experiment.experiment_id)


def cause(error: BaseException) -> BaseException:
    """The network's own error, from under the layers that MLflow and requests wrap it in."""
    root = error
    while root.__context__:
        root = root.__context__
    return root if isinstance(root, OSError) and isinstance(error, MlflowException) else error


def _holds_data(database: Path) -> bool:
    return database.exists() and database.stat().st_size > 0


def _create(database: Path, artifacts: str | None) -> None:
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(database.with_name(f".{database.name}.lock")):
        if not _holds_data(database):
            with replacing(database) as partial:
                partial.write_bytes(_blank_database(artifacts))


@functools.lru_cache(maxsize=1)
def _blank_database(artifacts: str) -> bytes:
    """Migrates in memory: a file that MLflow has half migrated can never be opened again."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    engine: Any = SqlAlchemyStore(f"{address.SQLITE}:memory:", artifacts).engine
    with engine.connect() as connection:
        content: bytes = connection.connection.driver_connection.serialize()
    engine.dispose()
    return content


def _reconnect_if_replaced(uri: str, database: Path) -> None:
    """A notebook may delete runs/ between runs, and open connections keep the old file."""
    inode = database.stat().st_ino
    if _inodes.setdefault(database, inode) != inode:
        from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore as Registry
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        SqlAlchemyStore(uri, address.artifact_root(uri)).engine.dispose()
        Registry(uri).engine.dispose()
        _inodes[database] = inode
