"""A real Ray, on loopback."""

import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil
import pytest

from pipeline.sweep.launchers.ray import offline_settings

RAY = ["hydra/launcher=ray", "monitor.trap.does=await_signal"]
SHARED = ["model.dropout=0.2", "checkpoint.every_n_steps=4"]
TWO_NODES = """
from ray.cluster_utils import Cluster

cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False})
[raylet] = cluster.add_node().all_processes["raylet"]
print(cluster.address, raylet.process.pid, flush=True)
input()
"""


def kill_family(process):
    for member in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


@pytest.fixture
def cluster(project, monkeypatch):
    """Two nodes of one CPU each. Returns the address and the second node's process."""
    for name, value in offline_settings().items():
        monkeypatch.setenv(name, value)
    # A cluster reports even that statistics are off. No request can be made to this address.
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "none:")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.setenv("RAY_health_check_period_ms", "500")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        monkeypatch.setenv("RAY_TMPDIR", scratch)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with psutil.Popen([sys.executable, "-c", TWO_NODES], cwd=scratch, **pipes) as nodes:
            try:
                address, raylet = nodes.stdout.readline().split()
                yield address, psutil.Process(int(raylet))
            finally:
                kill_family(nodes)


@pytest.mark.service
def test_a_lost_nodes_trial_goes_on_elsewhere(cli, spawn, sweep, children, cluster):
    address, second = cluster
    joined = [*RAY, *SHARED, f"hydra.launcher.address={address}", "seed=0,1,2"]
    # This path is another folder in every process, as a local disk is on every node.
    apart = spawn(*sweep.command(*joined, "hydra.sweep.dir=/proc/self/cwd/apart"))
    assert (apart.wait(), "does not share the sweep's folder" in apart.output) == (2, True)

    command = spawn(*sweep.command(*joined))
    command.wait_until(lambda: sweep.is_waiting(0) and sweep.is_waiting(1))
    lost = int(second.pid in [parent.pid for parent in sweep.process(1).parents()])
    assert second.pid in [parent.pid for parent in sweep.process(lost).parents()]
    sweep.mend()
    kill_family(second)
    sweep.process(1 - lost).kill()  # And on the node that is left, a trial's process.
    assert command.wait() == 0, command.output
    assert [sweep.starts(trial) for trial in range(3)] == [[0, 4], [0, 4], [0]]
    assert children(sweep)[1] == [(f"seed={seed}", "FINISHED") for seed in range(3)]

    assert cli(*sweep.command(*SHARED, "seed=0,1,2", "hydra.sweep.dir=unbroken")).code == 0
    for trial in range(3):
        sweep.assert_equal(trial, f"unbroken/{trial}")


@pytest.mark.service
def test_a_local_ray_saves_a_stacked_search_on_ctrl_c(cli, spawn, sweep):
    search = ["hydra/sweeper=search", "hydra.sweeper.n_trials=4", "optimizer.lr=interval(0,0.1)"]
    shared = [*SHARED, "trainer=stacked", *search]
    command = spawn(*sweep.command(*RAY, *shared, "hydra.launcher.cpus_per_trial=1"))
    command.wait_until(lambda: sweep.is_waiting(0))
    family = psutil.Process(command.pid).children(recursive=True)
    sweep.mend()
    command.send(signal.SIGINT)
    assert command.wait() == 130, command.output
    sweep.await_end(family)
    assert (sweep.statuses[0], sweep.result(0)["steps"]) == ("interrupted", 5)

    resumed = spawn("resume", "sweep", "hydra.launcher.cpus_per_trial=0.5")
    assert resumed.wait() == 0, resumed.output
    assert (sweep.statuses, sweep.starts(0)) == (["finished"] * 4, [0, 5])
    assert cli(*sweep.command(*shared, "hydra.sweep.dir=unbroken")).code == 0
    for trial in range(4):
        sweep.assert_equal(trial, f"unbroken/{trial}")


@pytest.mark.parametrize(
    ("override", "message"),
    [("gpus_per_trial=1.5", "a whole number"), ("address=ray://127.0.0.1:1", "Ray Client")],
)
def test_a_mistake_in_rays_options_is_named(cli, sweep, override, message):
    done = cli(*sweep.command(*RAY, f"hydra.launcher.{override}"))
    assert (done.code, message in done.err, sweep.path.exists()) == (2, True, False)
