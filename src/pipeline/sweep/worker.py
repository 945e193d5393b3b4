"""One trial in a forked process, so that nothing it does can reach another."""

import contextlib
import faulthandler
import gc
import multiprocessing.connection
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from pipeline.console import terminal
from pipeline.machine import die_with_parent

LOG_FILE = "output.log"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
WAIT_SECONDS = 0.25


class Worker:
    def __init__(self, work: Callable[[], object], log: Path) -> None:
        fork = multiprocessing.get_context("fork")
        self._process = fork.Process(target=_main, args=(work, log, os.getpid()))
        # The child must not meet a signal while it still has the parent's handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        # Its collector would otherwise touch, and so copy, every page of objects.
        gc.freeze()
        try:
            with warnings.catch_warnings():
                # Python warns of any thread, even the idle pools of Arrow and BLAS.
                warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
                self._process.start()
        finally:
            gc.unfreeze()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.sentinel = self._process.sentinel
        self.pid = self._process.pid or 0

    @staticmethod
    def wait(workers: Iterable["Worker"]) -> None:
        """Until one of them ends, or for a moment."""
        sentinels = [worker.sentinel for worker in workers]
        multiprocessing.connection.wait(sentinels, WAIT_SECONDS)

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def send(self, number: int) -> None:
        if self.is_alive():
            os.kill(self.pid, number)

    def close(self) -> int:
        """Ends the process and all that it started. The exit code is negative after a signal."""
        self.send(signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.join()
        code = self._process.exitcode or 0
        self._process.close()
        return code


def _main(work: Callable[[], object], log: Path, parent: int) -> None:
    die_with_parent(parent)
    # Out of the terminal's reach: Ctrl-C comes once, by way of the parent.
    os.setpgid(0, 0)
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # A notebook or the live table may have replaced these.
    sys.stdout = sys.stderr = os.fdopen(1, "w", 1, "utf-8", "backslashreplace", closefd=False)
    faulthandler.disable()  # Enabling it again would keep the parent's file.
    faulthandler.enable(2)
    terminal.cache_clear()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Slurm warns every process of a job, and only the parent may ask for the requeue.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        work()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def explain_exit(code: int) -> str | None:
    """Why a trial's process ended without a result; None if it was asked to stop."""
    if -code in STOP_SIGNALS or code - 128 in STOP_SIGNALS:
        return None
    if code == -signal.SIGKILL:
        return "Killed by SIGKILL, which is what the system sends when it is out of memory."
    if code < 0:
        return f"Crashed with {signal.Signals(-code).name} ({signal.strsignal(-code)})."
    return f"The process exited with status {code} before the run had ended."
