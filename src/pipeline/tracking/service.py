"""The sender's process: the only one that talks to MLflow, for a command and all its forks.

Apart from training, it shares no GIL, imports or settings with it, and cannot hang it.
"""

import gc
import json
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener
from typing import NoReturn

from pipeline.record.files import without_credentials
from pipeline.tracking.link import READY, Request
from pipeline.tracking.subject import Subject

JOURNAL_SECONDS = 2.0
TRIAL_JOURNAL_SECONDS = 10.0
OUTAGE_SECONDS = 15.0
SLOW_SECONDS = 15.0
STALL_SECONDS = 30.0
# MLflow loads these if they are installed, which doubles its time and memory to import.
UNUSED_PACKAGES = ("numpy", "pandas", "pyarrow", "scipy")

_stalls: dict[str, tuple[float, str]] = {}
_warm_ups = ThreadPoolExecutor(max_workers=1)


def main() -> NoReturn:
    # Schedulers signal every process of a job, and the run's last status is still to be sent.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    key = json.loads(sys.stdin.buffer.readline()).encode()
    # An abstract socket leaves no file behind after a kill.
    address = f"\0pipeline-{secrets.token_hex(8)}" if sys.platform == "linux" else None
    listener = Listener(address, backlog=128, authkey=key)
    print(f"\n{READY}{json.dumps(os.fsdecode(listener.address))}", flush=True)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    _adopt(dict(os.environ), patient=False)
    _warm_ups.submit(_import_mlflow)
    threading.Thread(target=_accept, args=(listener,)).start()
    for line in sys.stdin.buffer:
        _warm_ups.submit(_prepare, json.loads(line))
    os._exit(0)


def _accept(listener: Listener) -> NoReturn:
    while True:
        with suppress(OSError, EOFError, AuthenticationError):
            threading.Thread(target=_serve, args=(listener.accept(),)).start()


def _import_mlflow() -> None:
    gc.disable()
    sys.modules.update(dict.fromkeys(UNUSED_PACKAGES))  # type: ignore[arg-type]
    try:
        import pipeline.tracking.sender  # noqa: F401
    finally:
        for name in UNUSED_PACKAGES:
            del sys.modules[name]
        gc.freeze()
        gc.enable()


def _prepare(uri: str) -> None:
    from pipeline.tracking.store import prepare

    _attempt(uri, lambda: prepare(uri), pauses=(0,))


def _serve(connection: "Connection[str | None, Request]") -> None:
    """Answers each request with an error or None. Between two, it follows the journal."""
    with connection, suppress(OSError, EOFError):
        request = connection.recv()
        # Waits for MLflow's import, and for a warm-up to find out whether the store answers.
        _warm_ups.submit(_adopt, request.environment, request.patient).result()
        try:
            from pipeline.tracking.sender import Sender
        except Exception as fault:
            return connection.send(f"cannot import MLflow: {fault}")
        if request.patient:
            _stalls.pop(request.uri, None)
        sender = Sender(Subject(request.path), request.uri)
        if request.action == "begin":
            error = _attempt(request.uri, sender.begin)
            connection.send(error)
            # A sweep fills every core, and most of its trials are over before anyone looks.
            pause = TRIAL_JOURNAL_SECONDS if sender.subject.parent() else JOURNAL_SECONDS
            while not connection.poll(OUTAGE_SECONDS if error else pause):
                error = _attempt(request.uri, sender.send_journal, pauses=(0,))
            connection.recv()
        connection.send(_attempt(request.uri, sender.finish))


def _adopt(environment: dict[str, str], patient: bool) -> None:
    """Takes on the caller's environment, where credentials may have changed since the start."""
    timeout = "30" if patient else "8"
    defaults = {"MLFLOW_HTTP_REQUEST_TIMEOUT": timeout, "MLFLOW_DISABLE_TELEMETRY": "true"}
    # MLflow's own retries take minutes, and would repeat a request that creates a run.
    wanted = defaults | environment | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted)


def _attempt(
    uri: str, work: Callable[[], None], pauses: Sequence[float] = (0, 0.2, 0.8)
) -> str | None:
    """Tries again after a quick failure. A store that timed out is left alone for a while."""
    from pipeline.tracking.store import cause

    until, message = _stalls.get(uri, (0.0, ""))
    if time.monotonic() < until:
        return message
    for pause in pauses:
        time.sleep(pause)
        started = time.monotonic()
        try:
            work()
            return None
        except Exception as error:
            found = cause(error)
            text = without_credentials(str(found) or type(found).__name__)
            message = " ".join(text.split())[:300]
            if isinstance(found, TimeoutError) or time.monotonic() - started > SLOW_SECONDS:
                _stalls[uri] = (time.monotonic() + STALL_SECONDS, message)
                break
            if isinstance(found, ConnectionRefusedError):
                break
    return message


if __name__ == "__main__":
    main()
