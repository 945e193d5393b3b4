"""Works out how to reach an MLflow store, without importing MLflow.

That takes a tracking URI, and the environment variables that hold credentials and timeouts.
"""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote

from pipeline.core.credentials import without_credentials
from pipeline.store.locate import RUNS

SQLITE = "sqlite:///"
TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
UPLOAD_SECONDS = 120
UPLOAD_BYTES_PER_SECOND = 1_000_000

_lock = threading.Lock()
_wanted: dict[str, str] = {}
_upload_timeouts: list[int] = []


def resolve(uri: str | None, project: Path) -> str:
    """Returns the URI that applies, with an absolute path if it names a SQLite file."""
    uri = (uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{RUNS}/mlflow.db").strip()
    database = sqlite_file(uri)
    if database:
        return sqlite_uri(project / database.expanduser()) + "".join(uri.partition("?")[1:])
    return uri.rstrip("/")


def sqlite_file(uri: str) -> Path | None:
    if not uri.startswith(SQLITE):
        return None
    return Path(unquote(uri.removeprefix(SQLITE).partition("?")[0]))


def is_missing(uri: str) -> bool:
    """Returns whether the URI names a SQLite file that does not exist, which asking would make."""
    database = sqlite_file(uri)
    return database is not None and not database.is_file()


def sqlite_uri(database: Path) -> str:
    path = database.resolve().as_posix()
    # With its slashes quoted too, MLflow before 3.18 makes no folders from the quoted text.
    return SQLITE + (quote(path, safe="") if "%" in path or "?" in path else path)


def artifact_root(uri: str) -> str | None:
    """Returns the URI of artifacts/ beside a SQLite file. Other stores choose their own."""
    database = sqlite_file(uri)
    return (database.parent / "artifacts").as_uri() if database else None


def is_http(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def is_databricks(uri: str) -> bool:
    return uri.partition(":")[0] == "databricks"


def is_on_another_host(uri: str, home: str | None = None) -> bool:
    """Returns whether a SQLite store belongs to another host: `home`, or the job's submitter.

    SQLite's locks do not hold across hosts, so only that one host may write to it.
    """
    homes = (home, os.environ.get("SLURM_SUBMIT_HOST"))
    here = socket.gethostname().partition(".")[0]
    return bool(sqlite_file(uri)) and any(h and h.partition(".")[0] != here for h in homes)


def with_credentials(stored: str, given: str | None) -> str:
    """Adds the credentials of a URI for the same store, since run folders hold none."""
    known = [resolve(uri, Path.cwd()) for uri in (given, None)]
    return max([stored, *(uri for uri in known if without_credentials(uri) == stored)], key=len)


def place_in_project(uri: str, folder: Path, project: Path) -> str | None:
    """Returns a SQLite file's path within the project, if the run's folder is there too."""
    database, project = sqlite_file(uri), project.resolve()
    if database and all(path.resolve().is_relative_to(project) for path in (database, folder)):
        return database.resolve().relative_to(project).as_posix()
    runs = project / RUNS
    if database and runs.resolve() == database.parent:  # runs/ is a link to another place.
        return f"{RUNS}/{database.name}" if folder.is_relative_to(runs) else None
    return None


def after_move(stored: str, folder: Path, place: str | None) -> str:
    """Returns the URI of a SQLite file that may have been moved or copied with its runs.

    `place` is its path within the project, if it belongs to the project.
    """
    database = sqlite_file(stored)
    if database is None or (database.exists() and not place):
        return stored
    is_default = place == f"{RUNS}/{database.name}"
    for parent in folder.parents:
        found = parent / place if place else None
        if not (found and found.is_file()):
            found = parent / database.name if is_default or not database.exists() else None
        # A project may have come without its store, which is then made anew in runs/.
        if found and (found.is_file() or (is_default and parent.name == RUNS.name)):
            return sqlite_uri(found) + "".join(stored.partition("?")[1:])
    return stored if database.parent.exists() else without_credentials(resolve(None, Path.cwd()))


def adopt(environment: dict[str, str], long_timeout: bool = False) -> None:
    """Takes the caller's environment, where credentials may have changed since the start."""
    timeout = "30" if long_timeout else "8"
    defaults = {TIMEOUT: timeout, "PGCONNECT_TIMEOUT": timeout, "MLFLOW_DISABLE_TELEMETRY": "true"}
    # MLflow's own retries take minutes, and would repeat a request that creates a run.
    wanted = defaults | environment | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    with _lock:
        if wanted != _wanted:
            _wanted.clear()
            _wanted.update(wanted)
            for name in os.environ.keys() - wanted.keys():
                del os.environ[name]
            os.environ.update({name: wanted[name] for name in wanted.keys() - {TIMEOUT}})
            _set_timeout()


@contextmanager
def upload_timeout(size: int) -> Iterator[None]:
    """Lengthens the timeout, because a server answers an upload only once it has stored it.

    MLflow has one timeout for a process, so other threads' requests share it meanwhile.
    """
    seconds = UPLOAD_SECONDS + size // UPLOAD_BYTES_PER_SECOND
    with _lock:
        _upload_timeouts.append(seconds)
        _set_timeout()
    try:
        yield
    finally:
        with _lock:
            _upload_timeouts.remove(seconds)
            _set_timeout()


def _set_timeout() -> None:
    os.environ[TIMEOUT] = str(max([int(_wanted[TIMEOUT]), *_upload_timeouts]))
