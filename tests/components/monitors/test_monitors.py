import io
import logging
import math
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pipeline import EvalReport, MonitorContext, StepReport, UserError
from pipeline.components.monitors import specs
from pipeline.core.plugin.config import Origin


class Harness:
    """Stands in for a trainer, and records what a monitor logs and decides."""

    def __init__(self, spec, path=None, model=None, objective="validation/loss"):
        self.step, self.logged, self.stops = 0, [], []
        self.spec = spec
        self.context = MonitorContext(
            path=path,
            config=SimpleNamespace(
                objective=objective,
                trainer=SimpleNamespace(converges=False),
                picked=lambda key: key == "monitor.",
                origin=Origin((), {}),
            ),
            model=model,
            total_steps=100,
            log=lambda metrics: self.logged.append((self.step, dict(metrics))),
            stop=lambda reason: self.stops.append((self.step, reason)),
            direction=lambda metric: "max" if metric.endswith("accuracy") else "min",
        )
        self.monitor = spec.build(self.context)
        self.monitor.on_start(0)

    def train(self, loss=1.0, rows=8, weight=8.0):
        self.step += 1
        self.monitor.on_step(StepReport(self.step, 0, self.step, loss, 0.1, rows, weight))

    def evaluate(self, spec="validation", **metrics):
        self.monitor.on_evaluation(EvalReport(spec, self.step, 0, metrics))

    def checkpoint(self):
        file = io.BytesIO()
        torch.save((self.step, self.monitor.state_dict()), file)
        return file.getvalue()

    def resume(self, checkpoint=None):
        saved = checkpoint or self.checkpoint()
        self.step, state = torch.load(io.BytesIO(saved), weights_only=True)
        self.monitor.close()
        self.monitor = self.spec.build(self.context)
        self.monitor.load_state_dict(state)
        self.monitor.on_start(self.step)


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    time = SimpleNamespace(monotonic=lambda: now.seconds)
    for module in ("specs", "progress"):
        monkeypatch.setattr(f"pipeline.components.monitors.{module}.time", time)
    return now


RESUMES = pytest.mark.parametrize("resumes", [False, True], ids=["straight", "resumed"])


@RESUMES
@pytest.mark.parametrize(
    ("options", "history", "stop", "best"),
    [
        ({}, [3, 2, 2, 1, 1, 1], 6, (4, 1)),
        ({}, [math.nan, 2, math.nan, -math.inf], 4, (2, 2)),
        ({}, [math.nan, math.nan], 2, (None, None)),
        ({"min_delta": 1}, [5, 4.4, 3.8, 3.5, 3.2], 5, (5, 3.2)),
        ({"metric": "validation/accuracy"}, [1, 2, 1, 3, 3, 2], 6, (4, 3)),
        ({"metric": "train/loss"}, [2, 1, 1, 1], 4, (2, 1)),
    ],
)
def test_early_stopping(options, history, stop, best, resumes):
    run = Harness(specs.EarlyStopping(patience=2, **options))
    metric = options.get("metric", "validation/loss")
    spec, name = metric.split("/")
    for value in history:
        run.train()
        run.evaluate("other", **{name: 0.0})
        run.evaluate(spec, **{name: float(value)})
        if resumes:
            run.resume()
    assert [step for step, _ in run.stops] == [stop]
    assert metric in run.stops[0][1]
    assert run.monitor.on_end() == {"metric": metric, "best_step": best[0], "best_value": best[1]}


def test_early_stopping_follows_an_objective_of_training_loss():
    run = Harness(specs.EarlyStopping(patience=1), objective="train/loss")
    run.evaluate("train", loss=1.0)
    run.evaluate("train", loss=1.5)
    assert "train/loss did not improve" in run.stops[0][1]


def phases(resume_at):
    random = np.random.default_rng(0)
    losses, weights = random.random(12).astype(np.float32), random.uniform(1, 9, 12)
    run = Harness(specs.Phase(minibatches_per_phase=5))
    for loss, weight in zip(losses, weights, strict=True):
        run.train(torch.tensor(loss), 8, float(weight))
        if run.step == resume_at:
            run.resume()
    return losses, weights, run.monitor.on_end(), run.logged


def test_phases_are_weighted_means_with_an_unfinished_last_one(capsys):
    losses, weights, total, logged = phases(None)
    for (step, metrics), (first, end) in zip(logged, [(0, 5), (5, 10), (10, 12)], strict=True):
        mean = np.average(losses[first:end], weights=weights[first:end])
        assert step == end
        assert metrics == pytest.approx({"phase/loss": mean, "phase/examples": 8 * (end - first)})
    mean = np.average(losses, weights=weights)
    assert total == pytest.approx({"phases": 3, "loss": mean, "examples": 96})
    assert "phase 3 (unfinished)" in capsys.readouterr().out


def test_phases_are_identical_wherever_a_resume_falls():
    assert all(phases(step)[2:] == phases(None)[2:] for step in range(1, 13))


# Sharpness needs a run's data, and is tested in whole runs.
@pytest.mark.parametrize("name", [n for n in specs.pipeline_components() if n != "sharpness"])
def test_no_monitor_reads_the_loss_at_each_step(name, tmp_path, clock):
    class Unreadable:
        def __float__(self):
            pytest.fail("the loss was read")

    run = Harness(specs.pipeline_components()[name](), tmp_path, torch.nn.Linear(1, 1))
    for _ in range(49):
        run.train(Unreadable())
    run.monitor.close()
    assert (run.logged, run.stops) == ([], [])


@RESUMES
@pytest.mark.parametrize("interval", [1, 3])
def test_summaries_match_plain_norms(interval, resumes):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = Harness(specs.Summaries(every_n_steps=interval, per_parameter=True), model=model)
    for step in range(1, 7):
        optimizer.zero_grad()
        model(torch.randn(4, 3)).square().mean().backward()
        optimizer.step()
        run.train()
        if step % interval == 0:
            gradient = torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()
            weight = torch.cat([p.flatten() for p in model.parameters()]).norm().item()
            logged = run.logged[-1][1]
            found = [logged[f"summaries/{kind}_norm"] for kind in ("gradient", "weight", "update")]
            assert found == pytest.approx([gradient, weight, 0.1 * gradient], rel=1e-5)
            assert logged["summaries/weight_norm/bias"] == pytest.approx(model.bias.norm().item())
        if resumes:
            run.resume()
    assert [step for step, _ in run.logged] == list(range(interval, 7, interval))


def test_summaries_read_sparse_gradients():
    model = torch.nn.Embedding(5, 2, sparse=True)
    run = Harness(specs.Summaries(every_n_steps=1), model=model)
    model(torch.tensor([1, 1])).sum().backward()
    run.train()
    assert run.logged[0][1]["summaries/gradient_norm"] == pytest.approx(math.sqrt(8))


def test_the_time_limit_counts_training_over_resumes(clock):
    run = Harness(specs.TimeLimit(seconds=10))
    clock.seconds += 6
    run.train()
    clock.seconds += 1000
    run.resume()
    for _ in range(2):
        clock.seconds += 3
        run.train()
    assert [step for step, _ in run.stops] == [3]


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    model = torch.nn.Linear(3, 2)
    model.bias.data[0] = math.nan
    model(torch.ones(3)).sum().backward()
    run = Harness(specs.TensorBoard(every_n_steps=2, histograms_every_n_steps=4), tmp_path, model)
    for step in (1, 2, 3):
        run.train(float(step))
    checkpoint = run.checkpoint()
    run.train(99.0)
    run.resume(checkpoint)
    for step in (4, 5):
        run.train(float(step))
    run.evaluate(rows=9, accuracy=0.5)
    run.monitor.on_end()
    run.monitor.close()

    events = EventAccumulator(str(tmp_path / "tensorboard"), {"histograms": 0}).Reload()
    losses = [(event.step, event.value) for event in events.Scalars("train/loss")]
    assert losses == [(2, 1.5), (4, 3.5), (5, 5.0)]
    assert events.Scalars("validation/accuracy")[0].value == 0.5
    assert [event.step for event in events.Histograms("gradients/weight")] == [4, 5]
    assert events.Histograms("weights/weight")[0].histogram_value.num == 6


def test_tensorboard_names_its_extra(monkeypatch):
    monkeypatch.setattr(specs, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"experiment-pipeline\[tensorboard\]"):
        specs.TensorBoard().check_fit(None)


def test_progress_prints_occasional_plain_lines_to_a_log(clock, capsys):
    run = Harness(specs.Progress())
    run.evaluate(rows=9, loss=0.25, accuracy=0.5)
    for _ in range(50):
        clock.seconds += 0.5
        run.train(0.75)
    run.monitor.on_end()
    lines = capsys.readouterr().out.splitlines()
    assert [re.search(r"step (\d+)", line)[1] for line in lines] == ["2", "22", "42", "50"]
    assert lines[1] == (
        "epoch 1  step 22/100  loss 0.7500  2.00 steps/s  0:00:39 left  "
        "validation: loss 0.2500  accuracy 0.5000"
    )


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_bar_gives_way_to_other_output_and_restores_the_streams(clock, monkeypatch):
    screen = Terminal()
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setenv("TERM", "xterm")
    for _ in range(2):
        run = Harness(specs.Progress())
        clock.seconds += 1
        run.train(0.75)
        assert "0:01:39 left" in screen.getvalue()[-40:]
        print("(Pdb) ", end="")
        assert screen.getvalue().endswith("\r\r\x1b[J(Pdb) ")
        run.monitor.close()
        assert sys.stdout is screen


def test_the_bar_gives_way_to_logging(clock, monkeypatch):
    screen = Terminal()
    handler = logging.StreamHandler(screen)
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setattr(logging.root, "handlers", [handler])
    monkeypatch.setenv("TERM", "xterm")
    run = Harness(specs.Progress())
    clock.seconds += 1
    run.train()
    logging.getLogger("plugin").error("hello")
    run.monitor.close()
    assert screen.getvalue().endswith("\x1b[Jhello\n")
    assert handler.stream is screen


def test_progress_forgets_earlier_epochs_and_a_slow_start(clock, capsys):
    monitor = Harness(specs.Progress()).monitor
    for step, seconds in enumerate([60, 10, 10], 1):
        clock.seconds += seconds
        monitor.on_step(StepReport(step, step - 1, 1, 1 / step, ends_epoch=True))
    assert "loss 0.3333  0.10 steps/s" in capsys.readouterr().out.splitlines()[-1]


def test_a_notebook_gets_one_display_that_is_updated(clock, monkeypatch):
    from IPython.core import display_functions

    shown, stream = [], type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(display_functions, "display", lambda o, **how: shown.append((o, how)))
    run = Harness(specs.Progress())
    run.evaluate(loss=0.25, **{"<b>": 0.5})
    for _ in range(3):
        clock.seconds += 1
        run.train()
    run.monitor.on_end()
    assert [how.get("update", False) for _, how in shown] == [False, True, True, True]
    assert len({how["display_id"] for _, how in shown}) == 1
    assert 'value="3" max="3"' in shown[-1][0]["text/html"]
    assert "&lt;b&gt; 0.5" in shown[-1][0]["text/html"]
    assert stream.getvalue() == ""
