"""Starts the sender's process, or finds the one that a sweep shares, and passes it requests."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection
from multiprocessing.util import Finalize
from pathlib import Path

from pipeline.credentials import without_credentials
from pipeline.processes import Child
from pipeline.tracking.service import Action as Action
from pipeline.tracking.service import SenderRequest, serve

SHARED = "PIPELINE_SENDER"
_UNREACHABLE = (OSError, EOFError, ValueError, AuthenticationError)


class _SenderProcess:
    def __init__(self) -> None:
        self._key, self._owner = secrets.token_hex(), os.getpid()
        self._child = Child(partial(serve, self._key), Path(os.devnull), fork=False)
        # Unlike atexit, this also fires in a worker of multiprocessing.
        Finalize(None, self.stop, exitpriority=0)

    def warm_up(self, uri: str) -> None:
        if self._owner == os.getpid():
            self._child.connection.send(uri)

    @cached_property
    def endpoint(self) -> str:
        """The address and the key, as JSON. Waits for the process to have started."""
        try:
            return json.dumps([self._child.connection.recv(), self._key])
        except EOFError:
            raise ConnectionError("the process that talks to MLflow did not start") from None

    def stop(self) -> None:
        if self._owner == os.getpid():
            self._child.close()


@cache
def sender_process() -> _SenderProcess:
    """Kept for later runs of this process, since MLflow takes seconds to import."""
    return _SenderProcess()


@contextmanager
def shared_sender() -> Iterator[None]:
    """Processes started in the block use this one's sender, and so import no MLflow."""
    if SHARED in os.environ:
        yield
        return
    os.environ[SHARED] = sender_process().endpoint
    try:
        yield
    finally:
        os.environ.pop(SHARED, None)


def _connect(endpoint: str) -> "Connection[SenderRequest, str | None]":
    address, key = json.loads(endpoint)
    return Client(address, authkey=key.encode())


class Link:
    """A connection to the sender, for the requests about one folder."""

    def __init__(self, path: Path, uri: str, long_timeout: bool = False) -> None:
        self.uri = uri
        self._request = partial(SenderRequest, uri=uri, path=path, long_timeout=long_timeout)
        self._answer_is_late = self.is_shared = False
        # A shared sender may be on another host, and any sender may have been killed.
        with suppress(KeyError, *_UNREACHABLE):
            self._connection, self.is_shared = _connect(os.environ[SHARED]), True
            return
        try:
            self._connection = _connect(sender_process().endpoint)
        except _UNREACHABLE:
            sender_process().stop()
            sender_process.cache_clear()
            self._connection = _connect(sender_process().endpoint)

    def tell(self, action: Action) -> None:
        self._connection.send(self._request(action, wants_answer=False))

    def ask(self, action: Action, timeout: float | None = None) -> str | None:
        """Returns what went wrong, if anything."""
        error: str | None = "timed out"
        if self._answer_is_late and self._connection.poll():
            self._connection.recv()
            self._answer_is_late = False
        if not self._answer_is_late:
            self._connection.send(self._request(action, wants_answer=True))
            self._answer_is_late = not self._connection.poll(timeout)
            error = error if self._answer_is_late else self._connection.recv()
        return error and f"MLflow at {without_credentials(self.uri)}: {error}"

    def close(self) -> None:
        self._connection.close()
