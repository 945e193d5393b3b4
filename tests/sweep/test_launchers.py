import signal
import sys
import types

import psutil
import pytest
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from joblib.externals.loky import get_reusable_executor

from pipeline.sweep.launchers import hydra as hydra_launchers

SUBMITIT = ["hydra/launcher=submitit_local", "monitor.trap.does=await_signal", "model.dropout=0.2"]
DATA_BEHIND_PASSWORDS = """
import torch
def rows(token, typed, written):
    secret = "-".join(["made", "up"])  # Not spelled out, since a run keeps a copy of its code.
    assert token == f"{secret}-token"
    assert typed == f"https://ann:{secret}-word@127.0.0.1/feed?token={secret}-key"
    assert written == f"https://bob:{secret}-phrase@127.0.0.1"
    return torch.utils.data.TensorDataset(torch.randn(99, 4), torch.arange(99) % 2)
"""


def files_with_a_secret(sweep):
    files = [file for file in sweep.path.rglob("*") if file.is_file()]
    return [file for file in files if b"made-up" in file.read_bytes()]


@pytest.mark.parametrize(
    "launcher",
    [
        "hydra.output_subdir=.hydra",
        "hydra/launcher=basic",
        pytest.param(
            "hydra/launcher=submitit_local hydra.sweeper.max_batch_size=1",
            marks=pytest.mark.service,
        ),
    ],
)
def test_secrets_reach_the_trials_and_no_file(cli, sweep, project, monkeypatch, launcher):
    monkeypatch.setenv("TOKEN", "made-up-token")
    (project / "feed.py").write_text(DATA_BEHIND_PASSWORDS)
    (project / "conf/data").mkdir(parents=True)
    (project / "conf/data/feed.yaml").write_text(
        "_target_: feed.rows\ntoken: ${oc.env:TOKEN}\nwritten: https://bob:made-up-phrase@127.0.0.1"
    )
    typed = "+data.typed='https://ann:made-up-word@127.0.0.1/feed?token=made-up-key'"
    options = ["data=feed", typed, "trainer=stacked", "seed=0,1", *launcher.split()]
    done = cli(*sweep.command(*options))
    assert (done.code, sweep.statuses) == (0, ["finished", "finished"]), done
    assert files_with_a_secret(sweep) == []


@pytest.mark.parametrize(
    "launcher",
    ["hydra/launcher=basic hydra/sweeper=basic", "hydra/launcher=joblib hydra.launcher.n_jobs=2"],
)
@pytest.mark.slow
def test_hydras_own_launchers_run_the_same_sweep(cli, sweep, children, launcher):
    done = cli(*sweep.command("monitor.trap.does=raise,nothing", *launcher.split()))
    get_reusable_executor(reuse=True).shutdown(kill_workers=True)
    assert done.code == 1, done
    assert sweep.statuses == ["failed", "finished"]
    assert [status for _, status in children(sweep)[1]] == ["FINISHED", "FAILED"]
    sweep.mend()
    assert cli("resume", "sweep", "hydra/launcher=local").code == 0
    sweep.assert_equal(0, sweep.path / "1")


@pytest.mark.service
def test_a_preempted_job_requeues_and_a_stopped_sweep_recalls_it(spawn, cli, sweep, project):
    # The requeued job is to be held too, at a later step.
    plugin = project / "plugins/trap.py"
    plugin.write_text(plugin.read_text().replace("!= spec.at", "not in (spec.at, spec.at + 3)"))
    command = spawn(*sweep.command(*SUBMITIT, "trainer=lightning"))
    command.wait_until(lambda: sweep.is_waiting(0))
    trial = sweep.process(0)
    (sweep.path / "0/waiting").unlink()
    for process in (trial.parent(), trial):  # Slurm warns every process of the job.
        process.send_signal(signal.SIGUSR2)
    command.wait_until(lambda: sweep.is_waiting(0))
    assert sweep.starts(0) == [0, 5]

    family = psutil.Process(command.pid).children(recursive=True)
    command.send(signal.SIGTERM)
    assert command.wait() == 143, command.output
    sweep.await_end(family)
    assert sweep.statuses == ["interrupted"]

    sweep.mend()
    assert cli("resume", "sweep", "hydra/launcher=local").code == 0
    assert sweep.starts(0) == [0, 5, 8]
    assert cli("train", *sweep.quick, "model.dropout=0.2", "hydra.run.dir=alone").code == 0
    sweep.assert_equal(0, "alone")


def test_slurm_gets_a_large_sweep_in_arrays_that_it_takes(cli, sweep, monkeypatch):
    assert hydra_launchers.SLURM_ARRAY_TASKS <= 1001
    monkeypatch.setattr(hydra_launchers, "SLURM_ARRAY_TASKS", 2)
    arrays = []

    def train_here(executor):
        arrays.append(len(executor._batch))
        for jobs in executor._batch:
            executor._task.train(jobs, 1)

    monkeypatch.setattr(hydra_launchers.BatchExecutor, "_launch", train_here)
    done = cli(*sweep.command("hydra/launcher=submitit_slurm", "seed=0,1,2", "monitor=[]"))
    assert (done.code, arrays, sweep.statuses) == (0, [2, 1], ["finished"] * 3), done


def test_another_packages_sweeper_gets_objectives_from_the_local_launcher(cli, sweep, monkeypatch):
    returned, plugins = [], Plugins.instance()  # Its scan imports Hydra's own plugins anew.

    class Theirs(sys.modules["hydra._internal.core_plugins.basic_sweeper"].BasicSweeper):
        __module__, __qualname__ = "hydra_plugins.theirs", "Theirs"

        def sweep(self, arguments):
            returned.extend(job.return_value for job in super().sweep(arguments)[0])

    module = types.ModuleType(Theirs.__module__)
    module.Theirs = Theirs
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(plugins.class_name_to_class, f"{module.__name__}.Theirs", Theirs)
    node = {"_target_": f"{module.__name__}.Theirs", "max_batch_size": None}
    ConfigStore.instance().store("theirs", node, group="hydra/sweeper")

    password = "+tracking.tags.feed=https://ann:made-up-word@127.0.0.1/feed"
    done = cli(*sweep.command("hydra/sweeper=theirs", "optimizer.lr=0.0001,0.1", password))
    assert done.code == 0, done.err
    assert (sweep.path / "multirun.yaml").is_file()
    assert files_with_a_secret(sweep) == []
    assert returned == [sweep.result(trial)["objective"] for trial in (0, 1)]
    assert sweep.summary["winner"] == "1"


def test_trials_are_spawned_once_loading_the_data_has_started_cuda(cli, sweep, project):
    """A flag stands in for CUDA. The sweep fails if it forks."""
    (project / "on_gpu.py").write_text(
        "import torch\n"
        "def rows():\n"
        "    torch.cuda.is_started = True\n"
        "    return torch.utils.data.TensorDataset(torch.randn(99, 4), torch.arange(99) % 2)\n"
    )
    data = ["data=custom", "data._target_=on_gpu.rows", "model.dropout=0.2"]
    data += ["trainer=stacked"]  # Spares each fresh process the import of Lightning.
    assert cli("train", *sweep.quick, *data, "hydra.run.dir=alone").code == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_started", False)
        patch.setattr(torch.cuda, "is_initialized", lambda: torch.cuda.is_started)
        patch.delattr("os.fork")
        done = cli(*sweep.command(*data))
    del torch.cuda.is_started
    assert done.code == 0, done
    sweep.assert_equal(0, "alone")
