"""Starts a run's ranks on this machine, and watches them."""

import functools
import os
import socket
import sys
import time
import traceback
from contextlib import ExitStack, suppress

import torch
import torch.distributed

from pipeline.components.models.build import load_data
from pipeline.core.config.stored import Stored, from_stored, to_stored
from pipeline.core.errors import Interrupted, RunError, UserError
from pipeline.core.plugin.imports import with_pins
from pipeline.core.plugin.monitor import MonitorSpec
from pipeline.core.processes import Child, Connection, Killed, Signals, wait
from pipeline.run.active import ActiveRun
from pipeline.run.parts import build
from pipeline.store.checkpoints import read_checkpoint
from pipeline.store.folder import RunFolder
from pipeline.store.result import Diverged

LOOPBACK = "127.0.0.1"


def fit_on_ranks(run: ActiveRun) -> None:
    """Trains in one child for each rank. This process only watches, so it can record any death."""
    count = run.parts.config.trainer.process_count()
    run.release_model()
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    # The ranks meet at a port that is ours already, so parallel runs cannot race for it.
    store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    shared = {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "GROUP_RANK": "0",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    interface = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    if interface:
        shared["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", interface)
    # The ranks also need the passwords, which config.yaml leaves out.
    stored = to_stored(run.parts.config) | run.parts.config.as_dict()
    keeps_trunk = run.parts.config.lineage.keeps_trunk
    work = with_pins(functools.partial(_fit_rank, run.folder, stored, keeps_trunk, run.pruner))
    with ExitStack() as stack, run.signals.held():
        environments = [shared | {"RANK": n, "LOCAL_RANK": n} for n in map(str, range(count))]
        ranks = [stack.enter_context(Child(work, env=env, fork=False)) for env in environments]
        _watch(ranks, run.signals)
    run.signals.raise_if_received()


def _watch(ranks: list[Child], signals: Signals) -> None:
    is_stopping = False
    while True:
        if signals.received and not is_stopping:
            is_stopping = True
            for rank in ranks:
                rank.stop()
        alive = [rank for rank in ranks if rank.is_alive()]
        failures = list(filter(None, (_failure(number, rank) for number, rank in enumerate(ranks))))
        if failures:
            # The earliest failure is the cause. The other ranks only lost a peer.
            raise min(failures, key=lambda failure: failure[0])[1]
        # A rank that a signal ended before it could save would keep the others waiting.
        codes = [rank.exit_code() or 0 for rank in ranks]
        if not alive or min(codes) < 0:
            code = next(filter(None, codes), 0)
            if code:
                raise Interrupted(signals.received or abs(code) % 128)
            return
        wait(alive)


def _failure(number: int, rank: Child) -> tuple[float, BaseException] | None:
    """Returns when and how a rank failed, or None if it has not."""
    with suppress(EOFError, OSError):
        if rank.connection.poll():
            when, error, trace = rank.connection.recv()
            error.__cause__ = RunError(f"In rank {number}:\n{trace}")
            return when, error
    error = rank.error()
    if isinstance(error, Killed):
        return 0, Killed(f"Rank {number} was killed by SIGKILL.")
    return (0, RunError(f"Rank {number}: {error}")) if isinstance(error, RunError) else None


def _fit_rank(
    folder: RunFolder,
    stored: Stored,
    keeps_trunk: bool,
    pruner: MonitorSpec | None,
    owner: Connection,
) -> None:
    code = 0
    try:
        config = from_stored(stored, folder.path, folder.read_result())
        config = config.with_lineage(keeps_trunk=keeps_trunk)
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        data = load_data(config, folder.read_schema())
        parts = build(config, data, read_checkpoint(folder, quiet=True))
        with Signals().handled() as signals:
            ActiveRun(folder, parts, signals, pruner).fit()
    except Interrupted as interruption:
        code = 128 + interruption.signal_number
    except Exception as error:  # This is the top of the rank's process.
        code, trace = 1, traceback.format_exc().rstrip()
        # Only our own errors are sure to unpickle.
        kind = next((k for k in (Diverged, UserError, RunError) if isinstance(error, k)), None)
        sent = kind(str(error)) if kind else RunError(f"A rank failed.\n{trace}")
        owner.send((time.time(), sent, trace))
    sys.stdout.flush()
    # This skips the teardown, which can wait for ever on a peer that is gone.
    os._exit(code)
