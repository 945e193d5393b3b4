"""Runs a sweep for a program or a notebook, in a fresh interpreter.

The caller may have started CUDA or torch's threads, which a fork does not survive. The fresh
process can fork its trials, and nothing that it does stays with the caller.
"""

import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, TypeVar

from hydra.core.config_store import ConfigStore

from pipeline.core.config.choices import structured_configs
from pipeline.core.errors import Interrupted, RunError, UserError
from pipeline.core.machine import tune_process
from pipeline.core.processes import Child, Connection, wait
from pipeline.sweep.live_table import REDIRECTED, Draw, LiveTable, open_screen
from pipeline.sweep.preload import Portable

Value = TypeVar("Value")
WAIT_SECONDS = 0.1


def multirun(overrides: Sequence[str]) -> Path:
    """Runs a sweep and returns its folder, whether or not trials failed."""
    return call_detached(_sweep, list(overrides))


def _sweep(overrides: list[str]) -> Path:
    from pipeline.core.config.compose import Composer
    from pipeline.core.config.overrides import for_hydra
    from pipeline.sweep.start import run_sweep

    return run_sweep(Composer(), for_hydra(overrides))


def call_detached(function: Callable[..., Value], *arguments: Any) -> Value:
    """Calls the function in a fresh process, shows its output, and returns or raises as it does."""
    configs = structured_configs()

    def work(connection: Connection) -> None:
        for config in configs:
            ConfigStore.instance().store(*config)
        _serve(connection, lambda: function(*arguments), has_screen)

    with open_screen() as draw, TemporaryDirectory() as scratch:
        has_screen, log = draw is not None, Path(scratch, "log")
        log.touch()
        child = Child(Portable(work), log, fork=False)
        with child, log.open(encoding="utf-8", errors="replace") as output:
            try:
                outcome = _follow(child, output, draw)
            except KeyboardInterrupt:
                child.stop()  # A second interrupt leaves the block, which kills it.
                _follow(child, output, draw)
                raise Interrupted from None
    if outcome is None:
        raise child.error() or RunError("The sweep's process ended without a result.")
    value: Value
    value, error = outcome
    if error:
        raise error
    return value


def _follow(child: Child, output: IO[str], draw: Draw | None) -> tuple[Any, Any] | None:
    """Shows what the child prints and draws, until it ends. Returns its value and its error."""
    outcome, is_alive = None, True
    while is_alive:
        wait([child], WAIT_SECONDS)
        is_alive = child.is_alive()
        for line in output.readlines():
            (sys.stderr if line.startswith("warning: ") else sys.stdout).write(line)
        sys.stdout.flush()
        with suppress(EOFError, OSError):
            while child.connection.poll():
                message = child.connection.recv()
                if not isinstance(message, LiveTable):
                    outcome = message
                elif draw:
                    draw(message)
    return outcome


def _serve(connection: Connection, call: Callable[[], object], has_screen: bool) -> None:
    tune_process()
    REDIRECTED.set(connection.send if has_screen else None)
    try:
        connection.send((call(), None))
    except (UserError, RunError) as error:
        connection.send((None, error))
    except Exception:  # The error's class may not exist in the caller, so it goes as text.
        connection.send((None, RunError(traceback.format_exc())))
