"""Starts the sender's process and passes it requests."""

import atexit
import json
import os
import secrets
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from multiprocessing.connection import Client
from pathlib import Path
from typing import IO, Literal, cast

Action = Literal["begin", "finish"]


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
        self.key = secrets.token_hex().encode()
        # -P keeps the project's files from shadowing modules; a session of its own spares it
        # the terminal's Ctrl-C.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "pipeline.tracking.service"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._owner = os.getpid()
        self._lifeline = cast(IO[bytes], self._process.stdin)
        self._lifeline.write(self.key + b"\n")
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._lifeline.close)

    def prepare(self, uri: str) -> None:
        """Goes by standard input, so as not to wait for the process to have started."""
        with suppress(OSError, ValueError):  # In a fork the line is closed, and the store is ready.
            self._lifeline.write(json.dumps(uri).encode() + b"\n")

    @cached_property
    def address(self) -> str:
        with cast(IO[bytes], self._process.stdout) as output:
            line = output.readline()
        if not line:
            raise ConnectionError("`python -m pipeline.tracking.service` did not start")
        return str(json.loads(line))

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


class Link:
    """The conversation about one folder."""

    def __init__(self, path: Path, uri: str, patient: bool = False) -> None:
        global _service
        self._details = (uri, path, patient)
        self._unanswered = 0
        try:
            self._connection = Client(service().address, authkey=service().key)
        except (OSError, EOFError, ValueError):  # It was killed.
            service().stop()
            _service = None
            self._connection = Client(service().address, authkey=service().key)

    def ask(self, action: Action, timeout: float | None = None) -> str | None:
        """Returns what went wrong, if anything."""
        self._connection.send(Request(action, *self._details))
        self._unanswered += 1
        error: str | None = None
        while self._unanswered:
            if not self._connection.poll(timeout):
                return "timed out"
            error = self._connection.recv()
            self._unanswered -= 1
        return error

    def close(self) -> None:
        self._connection.close()
