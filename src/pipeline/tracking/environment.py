"""The sender's environment variables, through which MLflow takes its credentials and timeouts."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
UPLOAD_SECONDS = 120
UPLOAD_BYTES_PER_SECOND = 1_000_000

_lock = threading.Lock()
_wanted: dict[str, str] = {}
_upload_timeouts: list[int] = []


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
    """A server answers an upload only when its own store has the file.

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
