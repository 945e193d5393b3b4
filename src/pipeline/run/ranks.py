"""Starts a run's ranks on this machine from its saved config, and watches them."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import torch
import torch.distributed

from pipeline.errors import Interrupted, RunError, UserError
from pipeline.machine import die_with_parent
from pipeline.plugin.data import DataContext
from pipeline.plugin.monitor import MonitorSpec
from pipeline.record.checkpoints import read_checkpoint
from pipeline.record.folder import RunFolder
from pipeline.run.lifecycle import record_traceback
from pipeline.run.parts import Parts, build, load_data
from pipeline.training.signals import HANDLED, Signals

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.02
_INTERRUPTED = [128 + number for number in HANDLED] + [-number for number in HANDLED]


def fit_on_ranks(
    folder: RunFolder, parts: Parts, pruner: MonitorSpec | None, signals: Signals
) -> None:
    """This process only watches, so it can record the run's end whichever rank dies."""
    count = parts.config.trainer.process_count()
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    # The ranks meet at a port that is ours already, so parallel runs cannot race for it.
    store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    shared = {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        **os.environ,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "GROUP_RANK": "0",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    job = pickle.dumps((os.getpid(), folder.path, parts.config.overrides, pruner))
    with ExitStack() as stack, signals.held():
        ranks = []
        for rank in map(str, range(count)):
            command = [sys.executable, "-c", f"import {__name__} as ranks; ranks.main()"]
            environment = shared | {"RANK": rank, "LOCAL_RANK": rank}
            # In a group of its own, a rank hears of Ctrl-C once, from us.
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, process_group=0
            )
            stack.callback(_end, process)
            ranks.append(process)
            assert process.stdin
            with process.stdin:
                process.stdin.write(job)
        _watch(folder, ranks, signals)
    signals.raise_if_received()


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # Its loader workers too.
    process.wait()


def _watch(folder: RunFolder, ranks: list[subprocess.Popen[bytes]], signals: Signals) -> None:
    passed_on = False
    while True:
        if signals.received and not passed_on:
            passed_on = True
            for process in ranks:
                process.terminate()
        codes = [process.poll() for process in ranks]
        if faults := [(c, r) for r, c in enumerate(codes) if c and c not in _INTERRUPTED]:
            raise _failure(folder, *min(faults))
        # A rank that a bare signal ended had not begun, and the others would wait for it.
        if None not in codes or any(code and code < 0 for code in codes):
            if stopped := next(filter(None, codes), None):
                raise Interrupted(signals.received or abs(stopped) % 128)
            return
        time.sleep(POLL_SECONDS)


def _failure(folder: RunFolder, code: int, rank: int) -> Exception:
    if code < 0:
        return RunError(f"Rank {rank} was killed by {signal.Signals(-code).name}.")
    if not folder.traceback_file.exists():
        return RunError(f"Rank {rank} exited with status {code}.")
    trace = folder.traceback_file.read_text(encoding="utf-8").rstrip()
    for kind in (UserError, RunError):
        if message := trace.partition(f"\n{kind.__module__}.{kind.__name__}: ")[2]:
            return kind(message)
    return RunError(f"A rank failed.\n{trace}")


def main() -> None:
    """One rank. It reads its job from the owner's pipe."""
    owner, path, overrides, pruner = pickle.load(sys.stdin.buffer)
    die_with_parent(owner)
    folder = RunFolder(path)
    try:
        config = folder.read_config().model_copy(update={"overrides": overrides})
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        data = load_data(config, DataContext(folder.read_schema()))
        parts = build(config, data, read_checkpoint(folder, quiet=True))
        with Signals().handled() as signals:
            parts.fit(folder, pruner, signals)
        code = 0
    except Interrupted as interruption:
        code = 128 + interruption.signal_number
    except Exception as error:
        if not folder.traceback_file.exists():  # The first to fail; the rest only lose a peer.
            record_traceback(folder, error)
        code = 1
    sys.stdout.flush()
    # Without the teardown, which can wait for ever on a peer that is gone.
    os._exit(code)
