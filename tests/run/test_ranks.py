import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from faults import plan_fault
from mlflow import MlflowClient
from plain_training import assert_same_run, last_weights, save_rows

import pipeline

# 81 training rows leave a last batch of one row, so that one rank has none.
SHORT_SGD = [
    *("optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0.9", "model.hidden=[16,16]"),
    *("model.dropout=0", "data.batch_size=16", "trainer.max_epochs=2", "data.weight=weight"),
]
TWO = ["trainer.devices=2", "trainer.accelerator=cpu"]

pytestmark = pytest.mark.service  # Ranks meet at a server, as a cluster's do.


@pytest.fixture
def rows(project):
    plan_fault("never", "raise")
    random = np.random.default_rng(1)
    held = {
        "x_validation": random.normal(size=(101, 6)),
        "y_validation": random.integers(3, size=101),
    }
    return save_rows(rows=90, weight=random.uniform(0.1, 3, 90), **held)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def launch(spawn):
    """Two ranks as torchrun starts them, without its seconds of imports. Gives their statuses."""

    def start(*argv):
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
        shared |= {"LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}
        ranks = [spawn(*argv, RANK=rank, LOCAL_RANK=rank, **shared) for rank in "01"]
        codes = [rank.wait() for rank in ranks]
        print(*(rank.output for rank in ranks))
        return codes

    return start


def assert_matches_one_rank(path, overrides):
    one, two = pipeline.train([*overrides, "trainer.accelerator=cpu"]), pipeline.load(path)
    torch.testing.assert_close(last_weights(path), last_weights(one.path), rtol=0, atol=1e-5)
    assert two.metrics["validation"]["rows"] == 101
    assert two.history.keys() == one.history.keys()
    for key, points in one.history.items():
        np.testing.assert_allclose(two.history[key], points, atol=1e-5)


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_two_ranks_are_one_run_that_matches_one_rank(rows):
    options = [*rows, *SHORT_SGD, "exporter=[torch]"]
    run = pipeline.train([*options, *TWO, "tracking.experiment=two ranks"])
    assert [path.parent for path in Path("runs").rglob("result.json")] == [
        Path("runs", run.path.name)
    ]
    client = MlflowClient()
    experiment = client.get_experiment_by_name("two ranks").experiment_id
    assert [tracked.info.run_id for tracked in client.search_runs([experiment])] == [run.run_id]
    assert run.exports["final"]["torch"].exists()
    assert_matches_one_rank(run.path, options)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_accumulation_and_clipping_match_one_rank(rows, launch, strategy):
    options = [*rows, *SHORT_SGD, "trainer.accumulate_grad_batches=4"]
    options += ["trainer.gradient_clip_val=0.1", "optimizer.weight_decay=0.01"]
    command = ["train", *options, *TWO, f"trainer.strategy={strategy}", "hydra.run.dir=two"]
    assert launch(*command) == [0, 0]
    assert_matches_one_rank("two", options)


@pytest.mark.parametrize("optimizer", ["adagrad", "mine"])
def test_other_optimizers_take_sharded_weights(cli, rows, launch, optimizer):
    assert cli("new", "optimizer", "mine").code == 0
    options = [*rows, f"optimizer={optimizer}", "model.dropout=0", "trainer.max_steps=3"]
    assert launch("train", *options, *TWO, "trainer.strategy=fsdp", "hydra.run.dir=two") == [0, 0]
    one = pipeline.train([*options, "trainer.accelerator=cpu"])
    assert pipeline.load("two").objective == pytest.approx(one.objective, rel=1e-3)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_stop_together_and_resume_exactly(rows, launch, strategy):
    options = [
        *rows,
        *TWO,
        f"trainer.strategy={strategy}",
        "data.batch_size=16",
        "optimizer.lr=0.05",
    ]
    options += ["model.dropout=0.2", "model.batch_norm=true", "scheduler=cosine", "+monitor=fault"]
    options += ["monitor.early_stopping.patience=3"]
    assert launch("train", *options, "hydra.run.dir=whole") == [0, 0]
    assert pipeline.load("whole").result.stopped["by"] == "early_stopping"
    plan_fault(8, "SIGTERM")
    assert launch("train", *options, "hydra.run.dir=cut") == [143, 143]
    assert launch("resume", "cut") == [0, 0]
    assert_same_run("cut", "whole")


WATCHING = """
import mine, pytorch_lightning as pl, torch, torchmetrics


class Counting(mine.Classifier):
    def __init__(self):
        super().__init__()
        self.rows = torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.rows.update(len(batch[0]))
        self.log("val_count", self.rows)


class NeverWhole(pl.Callback):
    "Fails if the network is moved to its device in one piece, or is whole in training."

    def setup(self, trainer, module, stage):
        if stage == "fit":
            module.to = None

    def on_train_batch_start(self, trainer, module, *_):
        moments = [t for state in trainer.optimizers[0].state.values() for t in state.values()]
        for tensor in [*module.parameters(), *(t for t in moments if t.ndim)]:
            assert tensor.to_local().numel() < tensor.numel()
"""


def test_a_users_module_on_two_ranks_validates_as_in_lightning_and_resumes(rows, launch):
    Path("mine.py").symlink_to(Path(__file__).with_name("users_project.py"))
    Path("watching.py").write_text(WATCHING)
    classes = ["data=custom", "data._target_=mine.Loaders", "model=custom", "exporter=[]"]
    options = [*classes, "model._target_=watching.Counting", "trainer.max_epochs=2", *TWO]
    assert launch("train", *options, "hydra.run.dir=two") == [0, 0]
    run = pipeline.load("two")
    # Lightning's DistributedSampler repeats a row to even out the ranks. The final scores do not.
    assert run.history["validation/count"] == [(4, 38), (8, 38)]
    assert run.metrics["validation"]["count"] == 37
    assert launch("train", *options, "trainer.max_steps=6", "hydra.run.dir=cut") == [0, 0]
    assert launch("resume", "cut", "trainer.max_steps=null") == [0, 0]
    assert_same_run("cut", "two")


def test_fsdp_moves_and_restores_only_each_ranks_part(rows, launch):
    Path("mine.py").symlink_to(Path(__file__).with_name("users_project.py"))
    Path("watching.py").write_text(WATCHING)
    options = [*rows, *TWO, "trainer.strategy=fsdp", "trainer.max_epochs=2", "hydra.run.dir=two"]
    assert launch("train", *options, "trainer.callbacks=[{_target_:watching.NeverWhole}]") == [0, 0]
    assert launch("resume", "two", "trainer.max_epochs=3") == [0, 0]
    assert [step for step, _ in pipeline.load("two").history["validation/loss"]] == [1, 2, 3]


def test_a_dead_rank_fails_the_run_and_ends_the_others(rows, spawn):
    plan_fault(3, "wait")
    command = spawn("train", *rows, *TWO, "+monitor=fault", "hydra.run.dir=cut")
    command.wait_until(Path("waiting").exists)
    children = psutil.Process(command.pid).children()
    ranks = {child.environ().get("RANK"): child for child in children}
    ranks["1"].kill()
    assert command.wait() == 1
    assert "Rank 1 was killed by SIGKILL" in command.output
    assert not alive([ranks["0"]])
    run = pipeline.load("cut")
    assert run.status == "failed"
    assert MlflowClient().get_run(run.run_id).info.status == "FAILED"


def test_ranks_die_with_their_owner_and_save_on_ctrl_c(rows, spawn):
    options = [*rows, *TWO, "+monitor=fault", "checkpoint.every_n_steps=2", "hydra.run.dir=cut"]
    plan_fault(3, "wait")
    command = spawn("train", *options)
    command.wait_until(Path("waiting").exists)
    children = psutil.Process(command.pid).children()
    command.send(signal.SIGKILL)
    psutil.wait_procs(children, timeout=60)
    assert not alive(children)

    Path("waiting").unlink()
    plan_fault(5, "wait")
    command = spawn("resume", "cut", "trainer.max_epochs=100000", "~monitor.early_stopping")
    command.wait_until(Path("waiting").exists)
    os.killpg(command.pid, signal.SIGINT)
    Path("waiting").unlink()
    assert command.wait() == 130
    assert "from step 2" in command.output
    assert "Traceback" not in command.output
    assert pipeline.load("cut").steps >= 5


def test_two_torchrun_nodes(rows):
    options = [*rows, *SHORT_SGD]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    train = ["-m", "pipeline", "train", *options, "trainer.num_nodes=2", "trainer.accelerator=cpu"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={node}", *train], env=environment)
        for node in range(2)
    ]
    try:
        assert [node.wait(timeout=400) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    (folder,) = Path("runs").glob("2*")
    assert_matches_one_rank(folder, options)


def test_more_nodes_than_were_started_is_refused(cli):
    outcome = cli("train", "trainer.num_nodes=2")
    assert outcome.code == 2
    assert "torchrun" in outcome.err
