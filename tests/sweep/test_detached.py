import os
import signal
import sys

import pytest
import torch

from pipeline.core.errors import UserError
from pipeline.sweep.detached import call_detached, multirun
from pipeline.sweep.live_table import REDIRECTED

CELL = """
import torch
from pipeline import OptimizerSpec, hookimpl

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(64, 10))

class Plain(OptimizerSpec):
    lr: float = 0.1

    def build(self, parameters):
        return torch.optim.SGD(parameters, lr=self.lr)

@hookimpl
def pipeline_components():
    return {"plain": Plain}
"""


@pytest.fixture
def notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
    exec(CELL, vars(main))


@pytest.mark.slow
def test_what_a_notebook_defines_is_swept_after_torch_has_used_threads(
    cli, sweep, notebook, monkeypatch, capsys
):
    torch.set_num_threads(2)
    torch.ones(1_000_000).exp().sum()
    torch.set_num_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    own = ["model=custom", "model._target_=__main__.Net", "optimizer=plain", "trainer.threads=2"]
    shared = [*own, "trainer=stacked", "trainer.max_steps=12", "exporter=[]"]
    before, tables = (dict(os.environ), list(sys.path)), []
    screen = REDIRECTED.set(tables.append)
    try:
        assert multirun([*shared, "seed=0,1", "hydra.sweep.dir=sweep"]) == sweep.path
    finally:
        REDIRECTED.reset(screen)
    assert (dict(os.environ), sys.path) == before
    assert "winner" in capsys.readouterr().out
    assert tables[-1].headline.startswith("2 of 2 done")
    assert sorted(row[-1] for row in tables[-1].ended) == ["seed=0", "seed=1"]
    assert cli("train", *shared, "seed=1", "hydra.run.dir=alone").code == 0
    sweep.assert_equal(1, "alone")


def test_an_error_is_raised_in_the_caller_and_an_interrupt_is_passed_on(project, capsys, request):
    with pytest.raises(UserError, match=r"Did you mean 'optimizer.lr'"):
        multirun(["optimizer.lrr=1,2"])

    def saves_when_stopped():
        import time

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)

    # A background job inherits SIGINT as ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with pytest.raises(KeyboardInterrupt):
        call_detached(saves_when_stopped)
    assert capsys.readouterr().out == "saved\n"
