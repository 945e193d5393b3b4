"""What happens on GPUs, shown with stand-ins for them and with a simulated device."""

import multiprocessing
import os
import sys
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import pytorch_lightning as pl
import torch
from plain_training import save_rows
from torch import nn

from pipeline.components.models.build import load_data, with_frozen_features
from pipeline.components.optim.specs import SGD
from pipeline.components.trainers.lightning.module import Supervised
from pipeline.components.trainers.ranks import whole
from pipeline.core import machine
from pipeline.core.compat import lightning as compat
from pipeline.core.config.compose import Composer
from pipeline.core.errors import UserError
from pipeline.run.saved.network import choose_device, hide_unused_gpus

SECOND_RANK = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}
ON_A_SECOND_NODE = {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("overrides", "environment", "device"),
    [
        ([], {}, "cuda"),
        (["trainer.devices=[2,3]"], {}, "cuda:2"),
        (["trainer.devices=[2,3]"], SECOND_RANK, "cuda:3"),
        (["trainer.devices=[2]"], SECOND_RANK, "cuda:2"),
        (["trainer.devices=2"], SECOND_RANK, "cuda:1"),
        (["trainer.devices=2", "trainer.num_nodes=2"], ON_A_SECOND_NODE, "cuda:1"),
        (["trainer.devices=2", "trainer.strategy=fsdp"], SECOND_RANK, "cpu"),
        (["trainer.devices=2", "trainer.accelerator=cpu"], SECOND_RANK, "cpu"),
    ],
)
def test_frozen_features_are_computed_on_the_ranks_own_device(
    project, monkeypatch, overrides, environment, device
):
    config, model, moves = Composer().config([*save_rows(), *overrides]), nn.Module(), []
    data = load_data(config)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(type(config.model), "frozen_features", lambda *_: id)
    monkeypatch.setattr("pipeline.components.models.build.FeatureSplit", lambda *_: None)
    monkeypatch.setattr(model, "to", lambda device: moves.append(device) or model)
    with_frozen_features(config, data, model)
    assert moves == [device]


def test_whole_runs_on_the_simulated_device(tmp_path):
    """They need a process of their own, since torch cannot unregister a device."""
    cases = Path(__file__).with_name("on_simulated_device.py")
    # The fork server has the libraries imported, and has never trained.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        arguments = [str(cases), "-q", "--tb=short", f"--basetemp={tmp_path}"]
        assert process.submit(pytest.main, arguments).result(timeout=900) == 0


def test_these_tests_see_no_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize(
    ("overrides", "gpus", "device"),
    [
        ([], 1, "cuda"),
        (["trainer.accelerator=gpu"], 0, "cpu"),
        (["trainer.accelerator=cpu"], 1, "cpu"),
        (["trainer.devices=[2,3]"], 4, "cuda:2"),
        (["trainer.devices=[2,3]"], 1, "cuda"),
        (["trainer.devices=2", "trainer.strategy=fsdp"], 2, "cpu"),
    ],
)
def test_the_device_of_a_stored_run(project, monkeypatch, overrides, gpus, device):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    assert choose_device(Composer().config(overrides), nn.Module(), None) == device


def test_a_gpu_whose_driver_is_too_old_is_not_used(project, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.version.cuda", "13.2")
    monkeypatch.setattr(machine, "_driver_cuda_version", lambda: 13)
    automatic = Composer().config([]).trainer
    assert (automatic.device_type(), automatic.rules_out_gpus()) == ("cuda", False)
    monkeypatch.setattr(machine, "_driver_cuda_version", lambda: 12)
    assert (automatic.device_type(), automatic.rules_out_gpus()) == ("cpu", True)
    with pytest.raises(UserError, match="driver supports CUDA 12"):
        Composer().config(["trainer.accelerator=gpu"]).trainer.device_type()


WITH_A_GPU = """
import os
import torch


class Network(torch.nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        with open("visible.txt", "a") as file:
            print(repr(os.environ["CUDA_VISIBLE_DEVICES"]), file=file)
"""


@pytest.mark.parametrize(
    ("is_command", "more", "seen"),
    [(True, [], "''"), (False, ["-m", "seed=0"], "''"), (False, [], "'0'")],
    ids=["the command", "a sweep's processes", "a user's program keeps its GPUs"],
)
def test_a_cpu_run_hides_the_gpus(cli, monkeypatch, is_command, more, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("pipeline.run.is_command", lambda: is_command)
    Path("looking.py").write_text(WITH_A_GPU)
    model = ["model=custom", "model._target_=looking.Network"]
    short = ["trainer=stacked", "trainer.max_steps=1", "trainer.accelerator=cpu"]
    done = cli("train", *more, *save_rows(), *model, *short)
    assert done.code == 0, done.err
    assert set(Path("visible.txt").read_text().split()) == {seen}


def test_the_commands_on_a_stored_run_hide_the_gpus_that_they_do_not_use(cli, monkeypatch):
    Path("looking.py").write_text(WITH_A_GPU)
    model = ["model=custom", "model._target_=looking.Network"]
    short = ["trainer=stacked", "trainer.max_steps=1", "exporter=[]", "hydra.run.dir=run"]
    assert cli("train", *save_rows(), *model, *short).code == 0
    monkeypatch.setattr("pipeline.run.saved.network.is_command", lambda: True)

    def visible(*command):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        done = cli(*command)
        assert done.code == 0, done.err
        return Path("visible.txt").read_text().split()[-1]

    export = ["export", "run", "exporter=[torch]"]
    for command in (export, ["eval", "run"], ["predict", "run", "rows.npz", "-o", "out.csv"]):
        assert visible(*command) == "''"
    monkeypatch.setattr("pipeline.components.trainers.gradient_spec.present_gpus", lambda: ["cuda"])
    assert visible("eval", "run", "--accelerator", "cpu") == "''"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    hide_unused_gpus(Composer().config([]))
    hide_unused_gpus(Composer().config(["trainer.accelerator=cpu"]), "gpu")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"


@pytest.mark.parametrize(("rank", "kept"), [(0, 8), (1, 0)])
def test_only_the_first_rank_keeps_the_gathered_state(rank, kept):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
    try:
        shard = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
        state = whole({"sharded": shard, "plain": torch.ones(3)})
    finally:
        torch.distributed.destroy_process_group()
    assert (state["sharded"].numel(), state["plain"].numel()) == (kept, 3)


@pytest.mark.parametrize(("rows_on_all_ranks", "syncs"), [(3, True), (1, False)])
def test_a_rank_with_one_row_syncs_batch_norm_as_the_others_do(rows_on_all_ranks, syncs):
    network, training = nn.Sequential(nn.SyncBatchNorm(2), nn.BatchNorm1d(2)), []

    def forward(inputs):
        training.extend(layer.training for layer in network)
        return inputs

    network.forward = forward
    module = compat.subclass(Supervised, pl.LightningModule)(network, lambda x, *_: x.sum(), SGD())
    feed = SimpleNamespace(sizes=deque([(rows_on_all_ranks, 1.0)]))
    module.trainer = SimpleNamespace(world_size=2, train_dataloader=feed)
    module.training_step((torch.ones(1, 2), torch.ones(1), None, 1.0), 0)
    assert training == [syncs, False]


@pytest.mark.parametrize(("gpus", "variables"), [(0, {"CUDA_VISIBLE_DEVICES": ""}), (1, {})])
def test_a_ray_trial_without_gpus_sees_none(project, monkeypatch, gpus, variables):
    """Ray's part, which is to call the task on a node, is played here."""
    from pipeline.sweep.launchers import ray as launcher

    def remote(**_):
        return lambda function: SimpleNamespace(remote=function)

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(remote=remote))
    (project / launcher.SWEEP_FILE).touch()
    child = Mock(**{"is_alive.return_value": False, "error.return_value": None})
    task = Mock(path=project, project=project, **{"start.return_value": nullcontext(child)})
    stand_ins = {
        "pickle": SimpleNamespace(dumps=lambda work: work, loads=lambda work: work),
        "Portable": lambda work: SimpleNamespace(value=work),
        "read_options": lambda *_: launcher.RayOptions(gpus_per_trial=gpus),
        "new_lease": lambda path: path / "lease",
        "unfinished": lambda _, jobs: jobs,
        "_worker_data": Mock(),
        "import_training": Mock(),
        "_live_nodes": lambda: [{"Resources": {"CPU": 1, "GPU": 1}}],
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(launcher, name, value)
    launcher.RayExecutor(task, Mock()).submit([Mock(config=Composer().config([]))])
    assert task.start.call_args.args[-1] == variables
