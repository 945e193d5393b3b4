"""Several runs in one process, under a trainer that has them take turns step by step."""

import random
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from faults import plan_fault
from mlflow import MlflowClient
from plain_training import assert_same_run, save_rows

import pipeline
from pipeline.core.config.compose import Composer
from pipeline.core.errors import Interrupted
from pipeline.run import RunJob, train_together

TRAINER = """
import random, numpy, torch
from pipeline import Plan, StepReport, TrainerSpec, hookimpl


def steps(context):
    supervisor, model, train = context.supervisor, context.model, context.data.splits["train"]
    optimizer = torch.optim.SGD(model.parameters(), context.config.trainer.lr)
    supervisor.start()
    while True:
        plan = Plan(16, epoch=supervisor.epoch, start=supervisor.position)
        for position, batch in enumerate(train.batches(plan), plan.start + 1):
            optimizer.zero_grad()
            inputs = batch.inputs + 0.1 * (random.random() + numpy.random.rand())
            loss = torch.nn.functional.cross_entropy(model(inputs), batch.targets)
            loss.backward()
            optimizer.step()
            is_last = position == train.batch_count(plan)
            report = StepReport(supervisor.steps + 1, plan.epoch, position, loss.item())
            report.ends_epoch = is_last
            yield supervisor.step(report)


class Turns(TrainerSpec):
    lr: float = 0.1

    def fit(self, context):
        any(steps(context))

    def fit_together(self, contexts):
        going = {context: steps(context) for context in contexts}
        while going:
            for context in list(going):
                try:
                    with context.supervisor.random:
                        is_done, error = next(going[context]), None
                except (Exception, KeyboardInterrupt) as raised:
                    is_done, error = True, raised
                if is_done:
                    del going[context]
                    yield context, error


@hookimpl
def pipeline_components():
    return {"turns": Turns}
"""


@pytest.fixture
def options(project):
    plan_fault("never", "raise")
    Path("plugins/turns.py").write_text(TRAINER)
    return [*save_rows(), "trainer=turns", "model.dropout=0.3", "trainer.max_steps=20"]


def jobs_for(options, **variants):
    return [RunJob(Composer().config([*options, *more]), Path(n)) for n, more in variants.items()]


def test_a_run_equals_itself_alone_whatever_its_neighbours_do(options):
    plan_fault(4, "raise")
    jobs = jobs_for(
        options,
        diverges=["trainer.lr=1e30"],
        first=[],
        refused=["objective=validation/nothing"],
        fails=["+monitor=fault"],
        second=["seed=1", "trainer.max_steps=9"],
    )
    results = {job.path.name: result for job, result in train_together(jobs)}
    assert {name: result.failure_kind for name, result in results.items()} == {
        "refused": "error",
        "fails": "error",
        "second": None,
        "diverges": "diverged",
        "first": None,
    }
    assert "the planned fault" in Path("fails/output.log").read_text()
    assert re.findall(r"step (\d+)  loss", Path("second/output.log").read_text())[-1] == "9"
    assert "Trained 9 steps" in Path("second/output.log").read_text()
    assert_same_run("first", pipeline.train(options).path)
    assert_same_run("second", pipeline.train([*options, "seed=1", "trainer.max_steps=9"]).path)


def test_a_signal_saves_every_run_and_they_resume_together(options):
    plan_fault(8, signal.SIGTERM.name)
    jobs = jobs_for(options, a=["seed=1"], b=["+monitor=fault"])
    with pytest.raises(Interrupted):
        list(train_together(jobs))
    stopped = [pipeline.load(name).result for name in "ab"]
    assert [(r.status, r.steps) for r in stopped] == [("interrupted", 9), ("interrupted", 8)]
    assert [result.status for _, result in train_together(jobs)] == ["finished"] * 2
    assert_same_run("a", pipeline.train([*options, "seed=1"]).path)


@pytest.mark.tracked
def test_a_plugins_monitor_draws_and_logs_within_its_own_run(options):
    Path("plugins/noisy.py").write_text(
        "import mlflow, torch\n"
        "from pipeline import Monitor, MonitorSpec, hookimpl\n"
        "class Noisy(Monitor):\n"
        "    def on_evaluation(self, report):\n"
        "        mlflow.log_metric('drawn', torch.rand(()).item(), report.step)\n"
        "class Spec(MonitorSpec):\n"
        "    def build(self, context):\n"
        "        return Noisy()\n"
        "@hookimpl\n"
        "def pipeline_components():\n"
        "    return {'noisy': Spec}\n"
    )
    options = [*options, "+monitor=noisy", "trainer.max_steps=8"]
    list(train_together(jobs_for(options, a=[], b=["seed=1"])))
    results = [pipeline.load("a"), pipeline.load("b")]
    alone = pipeline.train(options)
    assert_same_run("a", alone.path)
    a, b, lone = (MlflowClient().get_run(r.run_id).data.metrics["drawn"] for r in [*results, alone])
    assert a == lone != b


def test_a_run_leaves_its_callers_generators_alone(options):
    def draws(between):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(7)
        between()
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(lambda: pipeline.train(options)) == draws(lambda: None)
