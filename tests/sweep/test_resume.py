import signal

import psutil
import pytest


@pytest.mark.parametrize(
    ("number", "code", "resumed_at"), [(signal.SIGINT, 130, 5), (signal.SIGKILL, -9, 4)]
)
def test_a_stopped_sweep_leaves_no_worker_and_resumes_exactly(
    cli, spawn, sweep, children, number, code, resumed_at
):
    trap = ["monitor.trap.does=await_signal", "monitor.trap.seeds=[1,2]"]
    shared = ["model.dropout=0.2", "checkpoint.every_n_steps=4"]
    command = spawn(*sweep.command("seed=0,1,2,3", "hydra.launcher.n_jobs=2", *trap, *shared))
    command.wait_until(lambda: sweep.is_waiting(1) and sweep.is_waiting(2))
    busy = cli("resume", "sweep")
    assert (busy.code, "in use by another process" in busy.err) == (2, True)

    family = psutil.Process(command.pid).children(recursive=True)
    assert sweep.process(1) in family
    command.send(number)
    assert command.wait() == code
    sweep.await_end(family)
    if number == signal.SIGINT:
        assert "pipeline resume sweep" in command.output
        assert sweep.statuses == ["finished", "interrupted", "interrupted", "pending"]

    sweep.mend()
    finished = sweep.files(0)
    assert cli("resume", "sweep").code == 0
    assert sweep.files(0) == finished
    assert [sweep.starts(n) for n in range(4)] == [[0], [0, resumed_at], [0, resumed_at], [0]]
    assert children(sweep)[1] == [(f"seed={seed}", "FINISHED") for seed in range(4)]
    assert cli("train", *sweep.quick, *shared, "seed=1", "hydra.run.dir=alone").code == 0
    sweep.assert_equal(1, "alone")


def test_a_killed_search_goes_on_from_its_checkpoints_after_a_sync(cli, spawn, sweep, children):
    search = ["hydra/sweeper=search", "hydra.sweeper.n_trials=2", "hydra.launcher.n_jobs=2"]
    shared = ["optimizer.lr=interval(0.001,0.1)", "checkpoint.every_n_steps=4"]
    command = spawn(*sweep.command(*search, *shared, "monitor.trap.does=await_signal"))
    command.wait_until(lambda: sweep.is_waiting(0) and sweep.is_waiting(1))
    family = psutil.Process(command.pid).children(recursive=True)
    command.send(signal.SIGKILL)
    sweep.await_end(family)
    assert cli("sync", "sweep").code == 0
    assert [sweep.result(n)["failure_kind"] for n in (0, 1)] == ["killed"] * 2

    sweep.mend()
    assert cli("resume", "sweep").code == 0
    assert sweep.statuses == ["finished"] * 2
    assert sweep.starts(0) == sweep.starts(1) == [0, 4]
    assert [status for _, status in children(sweep)[1]] == ["FINISHED"] * 2
