"""Starts, watches and ends child processes, and turns SIGINT and SIGTERM into exceptions."""

from __future__ import annotations

import faulthandler
import gc
import multiprocessing.connection
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pipeline.core.console import terminal
from pipeline.core.errors import Interrupted, RunError
from pipeline.core.machine import NVML_CHECK, die_with_parent, is_command

if TYPE_CHECKING:
    Connection = multiprocessing.connection.Connection[Any, Any]
    Work = Callable[[Connection], object]
else:
    Connection = getattr(multiprocessing.connection, "PipeConnection", None)  # On Windows.
    Connection = Connection or multiprocessing.connection.Connection


if sys.platform == "win32":
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
else:
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SIGKILL = 9
_SPAWNED = (
    "import sys; sys.path[:] = sys.argv[2:]; import pipeline.core.processes as p; p._run_spawned()"
)


class Killed(RunError):
    """The process was ended from outside, so its run can go on from its checkpoint."""


def fork_is_safe() -> bool:
    """Returns whether a forked child would work.

    CUDA, OpenMP's threads and macOS's libraries do not survive a fork, and Windows has none.
    """
    if "torch" in sys.modules:
        torch = sys.modules["torch"]
        # The command uses one thread until it has forked, but a user's program may have used more.
        may_have_threads = not is_command() and torch.get_num_threads() > 1
        if may_have_threads or torch.cuda.is_initialized():
            return False
        # Without NVML, a call of torch.cuda.is_available() starts CUDA and leaves no trace.
        checks_through_nvml = is_command() and os.environ.get(NVML_CHECK) == "1"
        if not checks_through_nvml and torch.cuda.device_count():
            return False
    return sys.platform == "linux"


class Child:
    """Calls `work(connection)` in a process that dies with this one.

    It has a process group of its own, so Ctrl-C reaches it once, by way of its parent. Unless it
    is forked, `work` is pickled and sent to a fresh interpreter. `beside_users_code` keeps a fork
    out of multiprocessing's sight, for a parent that goes on to run a user's code.
    """

    _stays_frozen = False

    def __init__(
        self,
        work: Work,
        log: Path | None = None,
        env: Mapping[str, str] = {},
        fork: bool | None = None,
        beside_users_code: bool = False,
    ) -> None:
        self.connection, theirs = multiprocessing.connection.Pipe()
        self._code: int | None = None
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
        # Linux signals a child when the thread that started it ends, not the process.
        setup = (log, os.getpid(), threading.current_thread() is threading.main_thread())
        with theirs:
            if fork_is_safe() if fork is None else fork:
                self._fork(work, theirs, setup, env, beside_users_code)
            else:
                self._spawn(pickle.dumps(work), theirs, setup, env)

    def _fork(
        self, work: Work, theirs: Connection, setup: Any, env: Mapping[str, str], is_bare: bool
    ) -> None:
        def main() -> None:
            self.connection.close()
            os.setpgid(0, 0)
            os.environ.update(env)
            _run_in_child(work, theirs, *setup)

        process = _BareFork(main) if is_bare else _ForkedProcess(main)
        # Signals are blocked until the child has replaced the parent's handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        # Counting walks through all the frozen objects, so it stops once there have been some.
        Child._stays_frozen = Child._stays_frozen or gc.get_freeze_count() > 0
        gc.freeze()  # Otherwise the child's garbage collector would copy every shared page.
        try:
            with warnings.catch_warnings():
                # Python warns if there is any thread, even an idle one of Arrow or BLAS.
                warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
                self.pid: int = process.start()
        finally:
            if not Child._stays_frozen:
                gc.unfreeze()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._poll: Callable[[], int | None] = process.poll
        self._join: Callable[[], object] = process.join

    def _spawn(self, work: bytes, theirs: Connection, setup: Any, env: Mapping[str, str]) -> None:
        """Starts a fresh interpreter. multiprocessing's spawn would rerun the user's script."""
        handle = theirs.fileno()
        options: dict[str, Any] = {"pass_fds": [handle], "process_group": 0}
        if sys.platform == "win32":
            os.set_handle_inheritable(handle, True)
            options = {
                "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
                "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
            }
        command = [sys.executable, "-P", "-c", _SPAWNED, str(handle), *map(str, sys.path)]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, env={**os.environ, **env}, **options
        )
        self.pid, self._poll, self._join = process.pid, process.poll, process.wait
        theirs.close()
        with suppress(OSError):  # If the child has already died, `error` will say so.
            self.connection.send((setup, work))

    def exit_code(self) -> int | None:
        """Returns None while the child runs, and a negative number if a signal ended it."""
        return self._poll()

    def is_alive(self) -> bool:
        return self._poll() is None

    def stop(self) -> None:
        """Asks the child to save its work and end."""
        if self.is_alive():
            os.kill(self.pid, getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM))

    def close(self) -> int:
        """Kills the child and every process that it started, and returns its exit code."""
        if self._code is None:
            with suppress(OSError):
                if self.is_alive():
                    os.kill(self.pid, _SIGKILL)
                if sys.platform != "win32":
                    os.killpg(self.pid, _SIGKILL)
            self._join()
            self.connection.close()
            self._code = self._poll()
        return self._code or 0

    def error(self) -> BaseException | None:
        """Returns the error that the child's exit code stands for, if there is one."""
        code = self._poll()
        if not code:
            return None
        if -code in STOP_SIGNALS or code - 128 in STOP_SIGNALS:
            return Interrupted(abs(code) % 128)
        if code == -_SIGKILL:
            return Killed(
                "Killed by SIGKILL, which is what the system sends when it is out of memory."
            )
        if code < 0:
            return RunError(
                f"Crashed with {signal.Signals(-code).name} ({signal.strsignal(-code)})."
            )
        return RunError(f"The process exited with status {code} before the run had ended.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def wait(children: Iterable[Child], seconds: float = 0.25) -> None:
    """Waits until one of the children ends or sends something, or the time is up."""
    if multiprocessing.connection.wait([child.connection for child in children], seconds):
        time.sleep(0.001)  # A connection closes a moment before its process has ended.


def is_running(pid: int | None) -> bool:
    """Returns whether the process exists and is not a zombie."""
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class _ForkedProcess:
    """A fork by multiprocessing, in which its pools and queues work as usual."""

    def __init__(self, main: Callable[[], None]) -> None:
        self._process = multiprocessing.get_context("fork").Process(target=main)
        self.join = self._process.join

    def start(self) -> int:
        self._process.start()
        return self._process.pid or 0

    def poll(self) -> int | None:
        """Returns the exit code, even where multiprocessing has lost it.

        If Ctrl-C arrives just as multiprocessing reaps a child, it reports it as alive forever.
        """
        process = self._process
        try:
            os.waitid(os.P_PID, process.pid or 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return -signal.SIGINT if process.exitcode is None else process.exitcode
        return process.exitcode


class _BareFork:
    """A fork that is not among `multiprocessing.active_children()`, which a user may wait for."""

    def __init__(self, main: Callable[[], None]) -> None:
        self._main = main
        self._code: int | None = None

    def start(self) -> int:
        self._pid = os.fork()
        if self._pid:
            return self._pid
        code = 1
        try:
            self._main()
            code = 0
        finally:
            os._exit(code)  # It must never return into its parent's code.

    def poll(self, block: bool = False) -> int | None:
        if self._code is None:
            try:
                ended, status = os.waitpid(self._pid, 0 if block else os.WNOHANG)
                self._code = os.waitstatus_to_exitcode(status) if ended else None
            except ChildProcessError:  # Other code has reaped it.
                self._code = 1
        return self._code

    def join(self) -> None:
        self.poll(block=True)


def _run_spawned() -> None:
    connection = Connection(int(sys.argv[1]))
    if sys.platform != "win32":
        os.set_inheritable(connection.fileno(), False)
    del sys.argv[1:]
    setup, work = connection.recv()
    # The work is unpickled after the set-up, so that an import error goes to the child's log.
    _run_in_child(lambda connection: pickle.loads(work)(connection), connection, *setup)


def _run_in_child(
    work: Work, connection: Connection, log: Path | None, parent: int, by_main_thread: bool
) -> None:
    if sys.platform == "linux" and by_main_thread:
        die_with_parent(parent)
    else:
        threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
    if log:
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        # A notebook or a live table may have replaced these.
        sys.stdout = sys.stderr = os.fdopen(1, "w", 1, "utf-8", "backslashreplace", closefd=False)
        faulthandler.disable()  # Enabling it again would keep the parent's file.
        faulthandler.enable(2)
        terminal.cache_clear()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        if sys.platform != "win32":
            # Slurm warns every process of a job, and only the parent may ask for the requeue.
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        work(connection)
    except KeyboardInterrupt as interruption:
        sys.exit(128 + getattr(interruption, "signal_number", signal.SIGINT))


def _exit_after(parent: int) -> None:
    if sys.platform == "win32":
        import psutil

        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
    else:
        while os.getppid() == parent:
            time.sleep(0.25)
    os._exit(1)


# One Ctrl-C may arrive twice, from the terminal and from the parent. A quick repeat is ignored.
_REPEAT_SECONDS = 2.0


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self.holding = False
        self._received_at = 0.0

    @contextmanager
    def handled(self) -> Iterator[Signals]:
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
