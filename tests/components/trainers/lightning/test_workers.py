import multiprocessing
import os
import signal
import time

import pytest
from torch.utils.data import DataLoader

from pipeline.components.data.custom.splits import shield_workers
from pipeline.core.processes import is_running


def be_killed_as_a_worker_starts(connection):
    run = os.getpid()

    def hold_the_worker():
        connection.send(os.getpid())
        os.kill(run, signal.SIGKILL)
        while os.getppid() == run:
            time.sleep(0.01)

    os.register_at_fork(after_in_child=hold_the_worker)
    shield_workers(loader := DataLoader(range(4), num_workers=1))
    list(loader)


@pytest.mark.parametrize("is_reaped", [True, False])
def test_a_worker_ends_if_its_run_was_killed_before_it_started(is_reaped):
    ours, theirs = multiprocessing.Pipe()
    run = multiprocessing.get_context("fork").Process(
        target=be_killed_as_a_worker_starts, args=(theirs,)
    )
    run.start()
    worker = ours.recv()
    if is_reaped:
        run.join()
    deadline = time.monotonic() + 20
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.01)
    if has_survived := is_running(worker):
        os.kill(worker, signal.SIGKILL)
    run.join()
    assert not has_survived
