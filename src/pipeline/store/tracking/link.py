"""Starts the process that talks to MLflow, shares it with others, and connects to it."""

import json
import os
import secrets
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from pipeline.core.credentials import without_credentials
from pipeline.core.errors import RunError
from pipeline.core.machine import with_variables
from pipeline.core.plugin.config import TrackingOptions
from pipeline.core.processes import Child, fork_is_safe
from pipeline.store.tracking import address, describe
from pipeline.store.tracking.service import Action, SenderRequest, serve

SHARED = "PIPELINE_SENDER"
_UNREACHABLE = (OSError, EOFError, ValueError, AuthenticationError)


def fork_sender() -> None:
    """Starts the sender as a fork, which shares this process's memory and waits until it is needed.

    Call this before any of the user's code has run, whose settings the sender must not inherit.
    """
    if fork_is_safe() and SHARED not in os.environ and not _senders:
        with suppress(OSError):
            _senders.append(_SenderProcess(fork=True))


def warm_up(options: TrackingOptions) -> None:
    """Has the sender import MLflow and open the store on another core. It writes nothing."""
    if _needs_own_sender(options):
        with suppress(OSError):
            sender_process().warm_up(address.resolve(options.uri, Path.cwd()))


def preload(options: TrackingOptions) -> None:
    """Starts the sender and captures the provenance now, so that later forks share both."""
    with suppress(OSError):
        describe.capture_for_trials(Path.cwd(), options.git_diff)
        if _needs_own_sender(options):
            _ = sender_process().endpoint


def _needs_own_sender(options: TrackingOptions) -> bool:
    uri = address.resolve(options.uri, Path.cwd())
    return SHARED not in os.environ and not address.is_on_another_host(uri)


class _SenderProcess:
    def __init__(self, fork: bool = False) -> None:
        self._key, self._owner = secrets.token_hex(), os.getpid()
        self._child = Child(
            partial(serve, self._key), Path(os.devnull), fork=fork, beside_users_code=True
        )
        # Unlike atexit, this also fires in a worker of multiprocessing.
        Finalize(None, self.stop, exitpriority=0)

    def warm_up(self, uri: str) -> None:
        if self._owner == os.getpid():
            self._child.connection.send((uri, dict(os.environ)))

    @cached_property
    def endpoint(self) -> str:
        """The address and the key, as JSON. Reading this waits until the process has started."""
        try:
            return json.dumps([self._child.connection.recv(), self._key])
        except EOFError:
            raise ConnectionError("the process that talks to MLflow did not start") from None

    def stop(self) -> None:
        if self._owner == os.getpid():
            self._child.close()


_senders: list[_SenderProcess] = []


def sender_process() -> _SenderProcess:
    """Returns this process's sender, which later runs reuse since MLflow is slow to import."""
    if not _senders:
        _senders.append(_SenderProcess())
    return _senders[0]


def shared_sender() -> AbstractContextManager[None]:
    """Makes the processes started in the block use this one's sender."""
    return with_variables({SHARED: os.environ.get(SHARED) or sender_process().endpoint})


def _connect(endpoint: str) -> "Connection[SenderRequest, Any]":
    address, key = json.loads(endpoint)
    return Client(address, authkey=key.encode())


class SenderLink:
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
            _senders.clear()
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

    def call(self, *call: Any) -> Any:
        self._connection.send(self._request("call", wants_answer=True, call=call))
        error = self._connection.recv()
        if error:
            raise RunError(f"MLflow at {without_credentials(self.uri)}: {error}")
        return self._connection.recv()

    def close(self) -> None:
        self._connection.close()
