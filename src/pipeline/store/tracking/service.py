"""Runs the sender's process, the only one that talks to MLflow for a command and its trials.

It shares no GIL, imports or settings with training, so MLflow cannot slow or hang a run.
"""

import functools
import gc
import os
import pkgutil
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any, Literal, NoReturn

from pipeline.core.compat.mlflow import system_monitors
from pipeline.core.credentials import without_credentials
from pipeline.core.errors import RunError
from pipeline.core.machine import importing
from pipeline.store.inventory import Inventory
from pipeline.store.journal import Journal, read_journal
from pipeline.store.tracking.address import adopt, is_http, sqlite_file
from pipeline.store.tracking.tracked import TrackedFolder

FIRST_SECONDS = 0.2
JOURNAL_SECONDS = 2.0
TRIAL_JOURNAL_SECONDS = 10.0
OUTAGE_SECONDS = 15.0
SLOW_SECONDS = 15.0
STALL_SECONDS = 30.0
# MLflow loads these if they are installed, which doubles its time and memory to import.
UNUSED_PACKAGES = ("numpy", "pandas", "pyarrow", "scipy")

Action = Literal["follow", "begin", "finish", "check", "delete", "call"]
"""`follow` only starts the sending of the journal, and `call` is about the store and no folder.
The others are methods of `Sender`."""

_failures: dict[str, tuple[float, str]] = {}
"""For each store whose last request failed: until when it is left alone, and the message."""
_turns: dict[tuple[str, bool], threading.Semaphore] = {}
_warm_ups = ThreadPoolExecutor(max_workers=1)


@dataclass
class SenderRequest:
    action: Action
    uri: str
    path: Path
    wants_answer: bool
    long_timeout: bool
    """Someone is waiting for this delivery alone, so give a slow store more time."""
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    call: tuple[Any, ...] = ()
    """A function of this package as MODULE.NAME, and its arguments after the client."""


def serve(key: str, parent: "Connection[str, tuple[str, dict[str, str]]]") -> NoReturn:
    """Tells the parent where it listens, and then warms up each store that the parent names."""
    # Schedulers signal every process of a job, and the run's last status is still to be sent.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    # An abstract socket leaves no file behind after a kill.
    address = f"\0pipeline-{secrets.token_hex(8)}" if sys.platform == "linux" else None
    listener = Listener(address, backlog=128, authkey=key.encode())
    parent.send(os.fsdecode(str(address or listener.address)))
    threading.Thread(target=_accept, args=(listener,)).start()
    with suppress(OSError, EOFError):
        while True:
            _warm_ups.submit(_warm_up, *parent.recv())
    os._exit(0)


def _accept(listener: Listener) -> NoReturn:
    while True:
        with suppress(OSError, EOFError, AuthenticationError):
            threading.Thread(target=_answer, args=(listener.accept(),)).start()


def _prepare(environment: dict[str, str], long_timeout: bool = False) -> None:
    adopt(environment, long_timeout)
    # A broken installation can raise anything. `_answer` imports it again, and reports the error.
    with suppress(Exception):
        _import_mlflow()


@functools.cache
def _import_mlflow() -> None:
    hidden = [name for name in UNUSED_PACKAGES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        with importing():
            import pipeline.store.tracking.sender  # noqa: F401
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()


def _warm_up(uri: str, environment: dict[str, str]) -> None:
    _prepare(environment)
    from pipeline.store.tracking.sender import warm_up

    with importing():  # A store brings as many modules again.
        _attempt(uri, lambda: warm_up(uri), pauses=(0,))


def _answer(connection: "Connection[Any, SenderRequest]") -> None:
    """Answers requests with an error or None. Between two, it sends the journal's new lines."""
    with connection, suppress(OSError, EOFError):
        request = connection.recv()
        # Waits for MLflow's import, and for a warm-up to find out whether the store answers.
        _warm_ups.submit(_prepare, request.environment, request.long_timeout).result()
        try:
            from pipeline.store.tracking.sender import Sender
        except Exception as fault:  # A broken installation can raise anything on import.
            return connection.send(f"cannot import MLflow: {fault}")
        if request.long_timeout:
            _failures.pop(request.uri, None)
        if request.action == "call":
            return _call(connection, request)
        sender = Sender(TrackedFolder(request.path), request.uri)
        folder = sender.folder
        # A sweep fills every core, and most of its trials are over before anyone looks.
        pause = TRIAL_JOURNAL_SECONDS if folder.parent() else JOURNAL_SECONDS
        is_sampled = request.action == "follow" and folder.notes().system_metrics
        is_sampled = is_sampled and not folder.inventory.is_foreign(folder.system_file)
        sampler = SystemSampler(folder.system_file, folder.inventory) if is_sampled else None
        error = None
        while True:
            if sampler and request.action == "finish":
                sampler.sample()
            if request.action != "follow":
                with _turn(request.uri, is_urgent=request.action == "begin"):
                    error = _attempt(request.uri, getattr(sender, request.action))
            if request.wants_answer:
                connection.send(error)
            # The first wait is short, so that a stack's runs are not all created at its end.
            wait = FIRST_SECONDS if request.action == "follow" else pause
            while not connection.poll(OUTAGE_SECONDS if error else wait):
                wait = pause
                if sampler:
                    sampler.sample()
                with _turn(request.uri, is_urgent=False):
                    error = _attempt(request.uri, sender.send_journal, pauses=(0,))
            request = connection.recv()


def _call(connection: "Connection[Any, SenderRequest]", request: SenderRequest) -> None:
    """Answers with an error, or else with None and then the function's value."""
    from pipeline.store.tracking.sender import connect

    name, *arguments = request.call
    function, values = pkgutil.resolve_name(f"{__package__}.{name}"), []

    def work() -> None:
        values.append(function(connect(request.uri), *arguments))

    with _turn(request.uri, is_urgent=False):
        error = _attempt(request.uri, work)
    connection.send(error)
    if not error:
        connection.send(values[-1])


def _turn(uri: str, is_urgent: bool) -> AbstractContextManager[object]:
    """Limits the threads that use a database. Runs that wait to begin have their own queue.

    One MLflow call holds several of its 15 connections, so many calls at once would deadlock.
    """
    if is_http(uri):
        return nullcontext()
    return _turns.setdefault((uri, is_urgent), threading.Semaphore(1 if sqlite_file(uri) else 2))


def _attempt(
    uri: str, work: Callable[[], None], pauses: Sequence[float] = (0, 0.2, 0.8)
) -> str | None:
    """Retries, and returns the error if any. A store that timed out is left alone for a time."""
    from pipeline.store.tracking.sender import cause

    until, message = _failures.get(uri, (0.0, ""))
    if time.monotonic() < until:
        return message
    for pause in pauses[:1] if message else pauses:
        time.sleep(pause)
        started = time.monotonic()
        try:
            work()
        except RunError as error:
            return str(error)
        except Exception as error:  # This is a thread's top, and each store has its own errors.
            found = cause(error)
            text = without_credentials(str(found) or type(found).__name__)
            message = " ".join(text.split())[:300]
            is_slow = isinstance(found, TimeoutError) or time.monotonic() - started > SLOW_SECONDS
            _failures[uri] = (time.monotonic() + STALL_SECONDS * is_slow, message)
            if is_slow or isinstance(found, ConnectionRefusedError):
                break
        else:
            _failures.pop(uri, None)
            return None
    return message


class SystemSampler:
    """Logs the machine's CPU, memory and GPU use to a journal of its own in the run's folder."""

    def __init__(self, journal_file: Path, inventory: Inventory) -> None:
        self._file, self._inventory = journal_file, inventory
        entries = list(read_journal(journal_file))
        self._step, self._size = len(entries), entries[-1].end if entries else 0
        self._monitors = system_monitors()
        self._read()  # CPU use is measured since the reading before.

    def sample(self) -> None:
        with closing(Journal(self._inventory.add(self._file), self._size)) as journal:
            journal.log(self._step, self._read())
            self._step, self._size = self._step + 1, journal.sync()

    def _read(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for monitor in self._monitors:
            monitor.collect_metrics()
            values |= {f"system/{key}": value for key, value in monitor.aggregate_metrics().items()}
            monitor.clear_metrics()
        return values
