"""Starts the sender's process, or finds the one that a sweep shares, and passes it requests."""

import json
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection
from multiprocessing.util import Finalize
from pathlib import Path
from typing import IO, Literal, cast

Action = Literal["begin", "finish"]
SHARED = "PIPELINE_SENDER"
READY = "listening at "
_UNREACHABLE = (OSError, EOFError, ValueError, AuthenticationError)


@dataclass
class Request:
    action: Action
    uri: str
    path: Path
    patient: bool
    """Someone is waiting for this delivery alone, so give a slow store more time."""
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))


class _Service:
    """Lives until its standard input closes, which the death of this process ensures."""

    def __init__(self) -> None:
        self._key = secrets.token_hex()
        # -P keeps the project's files from shadowing modules; a session of its own spares it
        # the terminal's Ctrl-C.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "pipeline.tracking.service"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._owner = os.getpid()
        self._lifeline = cast(IO[bytes], self._process.stdin)
        self.tell(self._key)
        # Unlike atexit, this also fires in a worker of multiprocessing.
        Finalize(None, self.stop, exitpriority=0)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._lifeline.close)

    def tell(self, text: str) -> None:
        """Goes by standard input, so as not to wait for the process to have started."""
        with suppress(OSError, ValueError):  # In a fork the line is closed, and the store is ready.
            self._lifeline.write(json.dumps(text).encode() + b"\n")

    @cached_property
    def endpoint(self) -> str:
        """The address and the key, as JSON."""
        line = ""
        with cast(IO[bytes], self._process.stdout) as output:
            for line in (raw.decode(errors="replace").strip() for raw in output):
                if line.startswith(READY):
                    return json.dumps([json.loads(line.removeprefix(READY)), self._key])
        raise ConnectionError(f"the process that talks to MLflow did not start: {line}")

    def stop(self) -> None:
        if self._owner == os.getpid():
            self._lifeline.close()
            self._process.kill()
            self._process.wait()


_service: _Service | None = None


def service() -> _Service:
    global _service
    _service = _service or _Service()
    return _service


@contextmanager
def shared() -> Iterator[None]:
    """Processes started in the block use this one's sender, and so import no MLflow."""
    if SHARED in os.environ:
        yield
        return
    os.environ[SHARED] = service().endpoint
    try:
        yield
    finally:
        os.environ.pop(SHARED, None)


def _connect(endpoint: str) -> "Connection[Request, str | None]":
    address, key = json.loads(endpoint)
    return Client(address, authkey=key.encode())


class Link:
    """The conversation about one folder."""

    def __init__(self, path: Path, uri: str, patient: bool = False) -> None:
        global _service
        self._details = (uri, path, patient)
        self._unanswered = 0
        self.is_shared = False
        # A shared sender may be on another host, and any sender may have been killed.
        with suppress(KeyError, *_UNREACHABLE):
            self._connection, self.is_shared = _connect(os.environ[SHARED]), True
            return
        try:
            self._connection = _connect(service().endpoint)
        except _UNREACHABLE:
            service().stop()
            _service = None
            self._connection = _connect(service().endpoint)

    def tell(self, action: Action) -> None:
        self._connection.send(Request(action, *self._details))
        self._unanswered += 1

    def ask(self, action: Action, timeout: float | None = None) -> str | None:
        """Returns what went wrong, if anything."""
        if self._unanswered and not self._connection.poll():
            return "timed out"  # It is still stuck on the request before.
        self.tell(action)
        error: str | None = None
        while self._unanswered:
            if not self._connection.poll(timeout):
                return "timed out"
            error = self._connection.recv()
            self._unanswered -= 1
        return error

    def close(self) -> None:
        self._connection.close()
