"""Opens an MLflow store. Only the sender's process imports this."""

import shlex
import sys
import threading
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Experiment

from pipeline.compat import mlflow as compat
from pipeline.credentials import without_credentials
from pipeline.errors import RunError
from pipeline.record.files import replacing
from pipeline.tracking import address

_opening = threading.RLock()
_inodes: dict[Path, int] = {}


def warm_up(uri: str) -> None:
    """Does the slow part of `connect` and leaves nothing on disk, since no run may follow."""
    database = address.sqlite_file(uri)
    if database and not _holds_data(database):
        with _opening:
            compat.blank_database()
    else:
        connect(uri).get_experiment_by_name("Default")


def connect(uri: str) -> MlflowClient:
    with _opening:
        if not address.is_http(uri):
            compat.disable_database_retries()
        if database := address.sqlite_file(uri):
            artifacts = str(address.artifact_root(uri))
            if not _holds_data(database):
                _create(database, artifacts)
            # A notebook may delete runs/ between runs, and open connections keep the old file.
            if _inodes.setdefault(database, inode := database.stat().st_ino) != inode:
                compat.close_connections(uri, artifacts)
                _inodes[database] = inode
        client = MlflowClient(uri)
        if database:
            compat.move_artifact_root(database, artifacts)
        return client


def experiment_id(client: MlflowClient, name: str) -> str:
    if (experiment := client.get_experiment_by_name(name)) is None:
        # The tag opens the UI on runs rather than on traces.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        if root := address.artifact_root(client.tracking_uri):
            tags[compat.OWN_EXPERIMENT_TAG] = "true"
        try:
            return client.create_experiment(name, root, tags)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            return experiment_id(client, name)
    require_active(client, experiment)
    return str(experiment.experiment_id)


def require_active(client: MlflowClient, experiment: Experiment) -> None:
    if experiment.lifecycle_stage != "deleted":
        return
    uri = client.tracking_uri
    restore = ["-m", "mlflow", "experiments", "restore", "-x", experiment.experiment_id]
    command = shlex.join([sys.executable, *restore])
    if uri == without_credentials(uri):
        advice = f"`MLFLOW_TRACKING_URI={shlex.quote(uri)} {command}`"
    else:
        advice = f"`{command}`, with the store's URI and credentials in MLFLOW_TRACKING_URI"
    raise RunError(f"the experiment '{experiment.name}' was deleted; restore it with {advice}")


def cause(error: BaseException) -> BaseException:
    """The network's own error, from under the layers that MLflow and requests wrap it in."""
    root = error
    while root.__context__:
        root = root.__context__
    return root if isinstance(root, OSError) and isinstance(error, MlflowException) else error


def _holds_data(database: Path) -> bool:
    return database.exists() and database.stat().st_size > 0


def _create(database: Path, artifacts: str) -> None:
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(database.with_name(f".{database.name}.lock")):
        if not _holds_data(database):
            with replacing(database) as partial:
                compat.write_database(partial, artifacts)
