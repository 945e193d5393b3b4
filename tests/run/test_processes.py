import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import child_work
import pytest

from pipeline.core.errors import Interrupted, RunError
from pipeline.core.processes import Child, Killed, fork_is_safe, is_running, wait

both_ways = pytest.mark.parametrize("fork", [True, False], ids=["fork", "spawn"])


def ended(child):
    while child.is_alive():
        wait([child])
    return child.error()


def is_gone(pid):
    deadline = time.monotonic() + 30
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not is_running(pid)


@both_ways
def test_a_child_has_its_environment_its_log_and_a_connection(fork, tmp_path):
    log = tmp_path / "new" / "output.log"
    with Child(child_work.echo, log, {"GREETING": "hello"}, fork) as child:
        child.connection.send("world")
        assert child.connection.recv() == "hello world"
        assert ended(child) is None
    assert log.read_text() == "echoed\n"
    assert "GREETING" not in os.environ


@both_ways
@pytest.mark.parametrize(
    ("number", "kind"),
    [(signal.SIGKILL, Killed), (signal.SIGTERM, Interrupted), (signal.SIGBUS, RunError)],
)
def test_the_way_that_a_child_ended_is_an_error_type(fork, number, kind, tmp_path):
    with Child(functools.partial(child_work.die, number), tmp_path / "log", fork=fork) as child:
        assert type(ended(child)) is kind


@both_ways
def test_closing_a_child_ends_what_it_started(fork):
    with Child(child_work.start_a_sleeper, fork=fork) as child:
        sleeper = child.connection.recv()
    assert is_gone(sleeper)


def test_a_child_beside_users_code_is_not_one_for_it_to_wait_for():
    with Child(child_work.start_a_sleeper, fork=True, beside_users_code=True) as child:
        sleeper = child.connection.recv()
        assert child.pid not in [other.pid for other in multiprocessing.active_children()]
    assert is_gone(sleeper)
    assert is_gone(child.pid)
    with Child(functools.partial(child_work.die, 9), fork=True, beside_users_code=True) as child:
        assert type(ended(child)) is Killed


@pytest.mark.parametrize("starter", ["start", "start_from_a_thread"])
def test_a_child_dies_with_its_parent_and_not_before(starter):
    with Child(getattr(child_work, starter), fork=False) as parent:
        pid = parent.connection.recv()
        assert is_running(pid)
        os.kill(parent.pid, signal.SIGKILL)
        assert is_gone(pid)


def test_a_spawned_child_does_not_run_the_users_script_again(tmp_path):
    script = "from pipeline.core.processes import Child\nprint('begun', flush=True)\n"
    script += "child = Child(id, fork=False)\nwhile child.is_alive(): child.connection.poll(1)\n"
    (tmp_path / "script.py").write_text(script + "print(child.error())")
    output = subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True)
    assert output == "begun\nNone\n"


def test_a_fork_is_unsafe_after_cuda_has_started_and_off_linux(monkeypatch):
    import torch

    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert fork_is_safe()
    with monkeypatch.context() as in_a_notebook:
        in_a_notebook.setattr("pipeline.core.processes.is_command", lambda: False)
        in_a_notebook.setattr(torch, "get_num_threads", lambda: 2)
        assert not fork_is_safe()
    monkeypatch.setattr(sys, "platform", "darwin")
    assert not fork_is_safe()
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert not fork_is_safe()


@pytest.mark.parametrize(
    ("is_command", "check", "is_safe"), [(True, "1", True), (True, "0", False), (False, "1", False)]
)
def test_beside_a_gpu_only_the_command_forks(monkeypatch, is_command, check, is_safe):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("pipeline.core.processes.is_command", lambda: is_command)
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", check)
    assert fork_is_safe() == is_safe


def test_the_command_has_cuda_checked_through_nvml_before_it_imports_a_plugin(project, monkeypatch):
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    (project / "plugins").mkdir()
    plugin = "import os\nprint('check:', os.environ.get('PYTORCH_NVML_BASED_CUDA_CHECK'))"
    (project / "plugins/asks.py").write_text(plugin)
    output = subprocess.check_output([sys.executable, "-m", "pipeline", "plugins"], text=True)
    assert "check: 1" in output


def test_a_child_has_ended_though_an_interrupt_lost_its_exit_code():
    with Child(lambda connection: None, fork=True) as child:
        os.waitpid(child.pid, 0)
        child.stop()
        assert not child.is_alive()
        assert isinstance(child.error(), Interrupted)
