"""Turns SIGINT and SIGTERM into an exception, which can be delayed until a step has ended."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.core.errors import Interrupted
from pipeline.core.processes import STOP_SIGNALS

# One Ctrl-C may arrive twice, from the terminal and from the parent. A quick repeat is ignored.
_REPEAT_SECONDS = 2.0


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self.holding = False
        self._received_at = 0.0

    @contextmanager
    def handled(self) -> Iterator["Signals"]:
        previous = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        installed = self.install()
        try:
            yield self
        finally:
            for number in STOP_SIGNALS if installed else ():
                signal.signal(number, previous[number])

    def install(self) -> bool:
        if threading.current_thread() is not threading.main_thread():
            return False
        for number in STOP_SIGNALS:
            signal.signal(number, self._receive)
        return True

    @contextmanager
    def held(self) -> Iterator[None]:
        """Delays the exception, so the block must check `received`. A second Ctrl-C ends it."""
        previous, self.holding = self.holding, True
        try:
            yield
        finally:
            self.holding = previous

    def raise_if_received(self) -> None:
        if self.received:
            raise Interrupted(self.received)

    def _receive(self, number: int, _frame: object) -> None:
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
            if not self.holding:
                raise Interrupted(number)
        elif time.monotonic() - self._received_at > _REPEAT_SECONDS:
            raise Interrupted(number)
