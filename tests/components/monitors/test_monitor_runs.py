"""Monitors in whole runs."""

import json
import re

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pipeline

SMALL = ["data=arrays", "data.path=data.npz", "data.validation=0.2", "data.test=0"]
SMALL += ["data.batch_size=30", "model=linear", "optimizer=sgd", "optimizer.momentum=0"]
WITNESS = """
from pipeline import Monitor, MonitorSpec, hookimpl


class Watching(Monitor):
    def __init__(self, context, spec):
        self.context, self.spec, self.seen = context, spec, []

    def on_step(self, report):
        self.seen.append([report.step, report.epoch, report.position, report.lr, report.loss])
        if report.step == self.spec.stop_at:
            self.context.stop("seen enough")
        if report.step == self.spec.spoil_at:
            self.context.model.weight.data.fill_(float("nan"))

    def on_evaluation(self, report):
        self.seen.append(f"{report.spec} {report.step}")

    def on_end(self):
        return {"seen": self.seen}


class Witness(MonitorSpec):
    '''Notes all that it sees.'''

    stop_at: int = 0
    spoil_at: int = 0

    def build(self, context):
        return Watching(context, self)


@hookimpl
def pipeline_components():
    return {"witness": Witness}
"""


@pytest.fixture(autouse=True)
def rows(project):
    """Eighty training rows with weights, in batches of 30, 30 and 20. The labels are noise."""
    random = np.random.default_rng(0)
    x = random.normal(size=(100, 20)).astype(np.float32)
    np.savez("data.npz", x=x, y=np.arange(100) % 2, weight=random.uniform(1, 9, 100))
    (project / "plugins").mkdir()
    (project / "plugins" / "witness.py").write_text(WITNESS)


def test_a_plugin_sees_each_step_and_evaluation_and_can_stop_the_run():
    options = ["monitor=[witness]", "monitor.witness.stop_at=5", "optimizer.lr=0.25"]
    run = pipeline.train([*SMALL, *options, "exporter=[]"])
    result = json.loads((run.path / "result.json").read_text())
    assert (result["status"], result["steps"]) == ("finished", 5)
    assert result["stopped"] == {"by": "witness", "reason": "seen enough"}
    seen = result["monitors"]["witness"]["seen"]
    assert [item if isinstance(item, str) else item[:4] for item in seen] == [
        *([1, 0, 1, 0.25], [2, 0, 2, 0.25], [3, 0, 3, 0.25], "train 3", "validation 3"),
        *([4, 1, 1, 0.25], [5, 1, 2, 0.25], "train 5", "validation 5"),
    ]


def test_early_stopping_ends_the_run_and_reports_the_kept_step(cli):
    outcome = cli("train", *SMALL, "exporter=[]", "monitor.early_stopping.patience=2")
    run = pipeline.load("latest")
    step, value = min(run.history["validation/loss"], key=lambda point: point[1])
    assert (run.result.stopped["by"], run.steps) == ("early_stopping", step + 2 * 3)
    assert run.result.best_step == step
    report = {"metric": "validation/loss", "best_step": step, "best_value": value}
    assert run.result.monitors["early_stopping"] == report
    assert re.search(
        rf"epoch \d+  step {run.steps}/300  loss .* steps/s  validation: ", outcome.out
    )
    assert (outcome.err, re.findall("[\r\x1b]", outcome.out)) == ("", [])


def test_phases_summaries_and_events_agree_with_the_run():
    run = pipeline.train(
        [
            *SMALL,
            *["exporter=[]", "trainer.max_epochs=3", "optimizer.lr=0.1", "objective=train/loss"],
            *["monitor=[phase,summaries,tensorboard]", "trainer.accumulate_grad_batches=2"],
            *["monitor.phase.minibatches_per_phase=4", "monitor.summaries.every_n_steps=3"],
            *["monitor.tensorboard.every_n_steps=4", "tracking.log_every_n_steps=4"],
        ]
    )
    history = {key: dict(points) for key, points in run.history.items()}
    assert history["phase/examples"] == {4: 160, 6: 80}
    assert history["phase/loss"] == pytest.approx(history["train/loss"])
    total = (2 * history["phase/loss"][4] + history["phase/loss"][6]) / 3
    expected = {"phases": 2, "loss": total, "examples": 240}
    assert run.result.monitors["phase"] == pytest.approx(expected)

    steps = {step: 0.1 * history["summaries/gradient_norm"][step] for step in (3, 6)}
    assert history["summaries/update_norm"] == pytest.approx(steps, rel=1e-4)
    weights = torch.nn.utils.parameters_to_vector(run.model.parameters())
    assert history["summaries/weight_norm"][6] == pytest.approx(weights.norm().item())

    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    for key in ("train/loss", "validation/accuracy"):
        assert {e.step: e.value for e in events.Scalars(key)} == pytest.approx(history[key])
    assert {"weights/weight", "gradients/weight"} <= set(events.Tags()["histograms"])


def test_a_time_limit_still_scores_and_exports_and_can_be_raised(cli):
    limits = ["+monitor=time_limit", "monitor.time_limit.seconds=1e-9", "trainer.max_steps=4"]
    run = pipeline.train([*SMALL, *limits, "exporter=[torch]"])
    assert (run.status, run.steps, run.result.stopped["by"]) == ("finished", 1, "time_limit")
    assert run.history["validation/loss"] == [(1, run.objective)]
    assert run.exports["final"]["torch"].is_file()
    assert cli("resume", run.path, "monitor.time_limit.seconds=1e6").code == 0
    assert (run.steps, run.result.stopped["by"]) == (4, "max_steps")


@pytest.mark.parametrize(
    "more", [[], ["monitor.early_stopping.patience=1"], ["trainer.max_steps=6"]]
)
def test_a_loss_that_stays_non_finite_fails_the_run_and_names_the_step(cli, more):
    outcome = cli("train", *SMALL, "+monitor=witness", "monitor.witness.spoil_at=4", *more)
    run = pipeline.load("latest")
    assert (outcome.code, run.status, run.exports) == (1, "failed", {})
    assert "from step 5" in run.result.error
    assert run.result.error in outcome.err
    assert "Traceback" not in outcome.err
    assert run.history["validation/loss"][-1][0] <= 15
