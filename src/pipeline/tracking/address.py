"""What a tracking URI points at, worked out without importing MLflow."""

import os
import socket
from pathlib import Path
from urllib.parse import unquote

from pipeline.record.files import without_credentials
from pipeline.record.locate import RUNS

SQLITE = "sqlite:///"


def resolve(uri: str | None, project: Path) -> str:
    """The URI in force, with an absolute path if it has one."""
    uri = (uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{RUNS}/mlflow.db").strip()
    if database := sqlite_file(uri):
        return sqlite_uri(project / database.expanduser()) + "".join(uri.partition("?")[1:])
    return uri.rstrip("/")


def sqlite_file(uri: str) -> Path | None:
    if not uri.startswith(SQLITE):
        return None
    return Path(unquote(uri.removeprefix(SQLITE).partition("?")[0]))


def sqlite_uri(database: Path) -> str:
    return SQLITE + database.resolve().as_posix().replace("%", "%25").replace("?", "%3F")


def artifact_root(uri: str) -> str | None:
    """Beside a SQLite file; any other store decides for itself."""
    database = sqlite_file(uri)
    return str(database.parent / "artifacts") if database else None


def is_http(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def is_on_another_host(uri: str, home: str | None = None) -> bool:
    """SQLite's locks do not hold across hosts, so only `home` writes, or the job's submitter."""
    homes = (home, os.environ.get("SLURM_SUBMIT_HOST"))
    here = socket.gethostname().partition(".")[0]
    return bool(sqlite_file(uri)) and any(h and h.partition(".")[0] != here for h in homes)


def with_credentials(stored: str, given: str | None) -> str:
    """Run folders hold no credentials, so borrow them from a URI of the same place."""
    known = [resolve(uri, Path.cwd()) for uri in (given, None)]
    return max([stored, *(uri for uri in known if without_credentials(uri) == stored)], key=len)


def after_move(stored: str, folder: Path) -> str:
    """Follows a SQLite file that moved with its runs, or replaces one left on another machine."""
    database = sqlite_file(stored)
    if database is None or database.exists():
        return stored
    for parent in folder.parents:
        if (parent / database.name).is_file():
            return sqlite_uri(parent / database.name)
    return stored if database.parent.exists() else without_credentials(resolve(None, Path.cwd()))
