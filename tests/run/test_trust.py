"""Runs whose checkpoints hold objects."""

from pathlib import Path

import pytest
import torch
from faults import plan_fault
from plain_training import last_weights, save_rows

import pipeline
from pipeline.run.fork import needed_flags
from pipeline.store.code import stored_code
from pipeline.store.folder import RunFolder
from pipeline.store.trust import trusting

SOURCE = """
from pathlib import Path
import torch


class Counter:
    count = 0

    def __setstate__(self, state):
        Path("unpickled").touch()
        vars(self).update(state)


class Slowing(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                counter = self.state[parameter].setdefault("counter", Counter())
                counter.count += 1
                parameter -= group["lr"] / counter.count * parameter.grad
        return loss
"""
OPTIONS = ["data=arrays", "data.path=rows.npz", "exporter=[]", "baseline=none"]
OPTIONS += ["optimizer=custom", "optimizer._target_=mine.Slowing", "model=linear"]


@pytest.fixture(autouse=True)
def mine(project):
    Path("mine.py").write_text(SOURCE)
    save_rows()


def test_an_optimizers_objects_are_unpickled_only_with_trust(cli):
    whole = pipeline.train([*OPTIONS, "trainer.max_steps=6"])
    first = cli("train", *OPTIONS, "trainer.max_steps=3", "hydra.run.dir=run")
    assert (first.code, "mine.Counter" in first.err) == (0, True)
    Path("unpickled").unlink(missing_ok=True)

    refused = cli("resume", "run", "trainer.max_steps=5")
    assert (refused.code, "pipeline resume run --trust" in refused.err) == (2, True)
    with pytest.raises(pipeline.UserError, match="--trust"):
        pipeline.resume("run", {"trainer.max_steps": 5})
    assert not Path("unpickled").exists()

    assert cli("resume", "run", "--trust", "trainer.max_steps=5").code == 0
    run = pipeline.resume("run", {"trainer.max_steps": 6}, trust=True)
    with trusting(Path.cwd()):
        torch.testing.assert_close(last_weights(run.path), last_weights(whole.path), rtol=0, atol=0)


def test_a_sweep_asks_for_trust_before_any_trial_fails_for_it(cli):
    plan_fault(3, "raise")
    options = [*OPTIONS, "trainer=stacked", "trainer.max_steps=4", "checkpoint.every_n_steps=2"]
    assert cli("train", "-m", *options, "+monitor=fault", "hydra.sweep.dir=sweep").code == 1
    refused = cli("resume", "sweep")
    assert (refused.code, "pipeline resume sweep --trust" in refused.err) == (2, True)
    assert cli("resume", "sweep", "--trust").code == 0
    assert pipeline.load("sweep").steps == 4


def test_the_command_that_repeats_a_fork_has_the_flags_that_it_needs(cli):
    pipeline.train([*OPTIONS, "trainer=stacked", "trainer.max_steps=2", "hydra.run.dir=parent"])
    outcome = cli("fork", "parent", "--at=2", "--trust", "-m", "trainer.max_steps=3")
    assert "reproduce  pipeline fork parent --at 2 --trust trainer.max_steps=3" in outcome.out

    parent = RunFolder("parent")
    assert needed_flags(parent, 1) == []  # A replay from the start loads nothing of the parent's.
    Path("mine.py").write_text(SOURCE.replace("lr=0.1", "lr=0.2"))
    assert needed_flags(parent, 1) == ["--changed-code"]
    with stored_code(parent):
        assert needed_flags(parent, 2) == ["--trust", "--stored-code"]
