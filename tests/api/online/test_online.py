import os
import signal

import mlflow
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import pipeline
from pipeline import OnlineTrainer, UserError
from pipeline.core.errors import RunError

pytestmark = pytest.mark.usefixtures("project")
LABELS = ["yes", "no", "maybe"]
QUICK = ["model.hidden=[6]", "exporter=[]"]
CTRL_C = """
import os, signal
from pipeline import Monitor, MonitorSpec, hookimpl

class Presses(Monitor):
    def on_step(self, report):
        if report.step == 2:
            os.kill(os.getpid(), signal.SIGINT)

class Spec(MonitorSpec):
    def build(self, context):
        return Presses()

@hookimpl
def pipeline_components():
    return {"ctrl_c": Spec}
"""


def examples(count):
    random = np.random.default_rng(0)
    x = random.normal(size=(count, 4)).astype(np.float32)
    return x, x[:, :3].argmax(1), random.uniform(0.5, 2, count).astype(np.float32)


def feed(trainer, *columns):
    for example in zip(*columns, strict=True):
        trainer.train_on_example(*example)


def plain_loop(make_optimizer, size, x, y, weights, outputs=3, dropout=0.0, clip=None, rates=None):
    """Returns the weights at the end, and each minibatch's loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Dropout(dropout), nn.Linear(6, outputs))
    optimizer, losses = make_optimizer(model.parameters()), []
    criterion = functional.cross_entropy if y.ndim == 1 else functional.mse_loss
    parts = (torch.tensor(values).split(size) for values in (x, y, weights))
    for step, (inputs, targets, counts) in enumerate(zip(*parts, strict=True)):
        seen = []

        def closure(inputs=inputs, targets=targets, counts=counts, seen=seen):
            optimizer.zero_grad()
            each = criterion(model(inputs), targets, reduction="none").view(len(inputs), -1).mean(1)
            loss = (each * counts).sum() / counts.sum()
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            seen.append(loss.item())
            return loss

        if rates:
            optimizer.param_groups[0]["lr"] = rates[step]
        optimizer.step(closure)
        losses.append(seen[0])
    return list(model.parameters()), losses


def assert_same_weights(run, expected):
    torch.testing.assert_close(list(run.model.parameters()), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.tracked
def test_a_stream_equals_a_plain_loop_and_leaves_a_whole_tracked_run(capsys, shared_store, cli):
    x, y, weights = examples(1234)
    overrides = ["model.hidden=[6]", "optimizer=sgd", "optimizer.lr=0.3", "optimizer.momentum=0.5"]
    with OnlineTrainer([*overrides, "monitor.phase.minibatches_per_phase=2"], LABELS) as trainer:
        feed(trainer, x, [LABELS[index] for index in y], weights)
    expected, losses = plain_loop(lambda p: torch.optim.SGD(p, 0.3, 0.5), 500, x, y, weights)
    run = pipeline.load("latest")
    assert (run.path, run.status, run.steps) == (trainer.run.path, "finished", 3)
    assert_same_weights(run, expected)

    totals = [weights[first : first + 500].sum() for first in (0, 500, 1000)]
    phases = [np.average(losses[:2], weights=totals[:2]), losses[2]]
    assert run.history["phase/examples"] == [(2, 1000), (3, 234)]
    assert [loss for _, loss in run.history["phase/loss"]] == pytest.approx(phases, rel=1e-5)
    assert run.objective == pytest.approx(np.average(losses, weights=totals), rel=1e-5)
    assert "over 1,234 examples" in capsys.readouterr().out

    answers = [LABELS[index] for index in run.model(torch.tensor(x)).argmax(1)]
    assert run.predict(x)["prediction"].tolist() == answers
    session = onnxruntime.InferenceSession(run.exports["final"]["onnx"])
    assert session.run(["prediction"], {"input": x})[0].tolist() == answers
    assert set(run.exports["final"]) == {"torch", "onnx", "mlflow"}
    tracked = mlflow.MlflowClient(shared_store).get_run(run.run_id)
    assert (tracked.info.status, tracked.data.params["optimizer.lr"]) == ("FINISHED", "0.3")
    assert tracked.data.metrics["phase/examples"] == 234
    assert tracked.inputs.dataset_inputs[0].dataset.digest == run.result.data_fingerprint[:32]

    outcome = cli("resume", run.path, "trainer.max_steps=9")
    assert (outcome.code, "model.init_from" in outcome.err) == (2, True)
    np.savez("new.npz", x=x, y=answers)
    assert "1.0000" in cli("eval", run.path, "+eval.new.path=new.npz").out


@pytest.mark.parametrize(
    ("overrides", "make_optimizer", "options"),
    [
        (
            "optimizer.weight_decay=0.1 model.dropout=0.3 trainer.gradient_clip_val=0.1 "
            "scheduler=linear trainer.max_steps=4 optimizer.lr=0.04",
            lambda p: torch.optim.AdamW(p, weight_decay=0.1),
            {"dropout": 0.3, "clip": 0.1, "rates": [0.04, 0.03, 0.02, 0.01]},
        ),
        (
            "optimizer=custom optimizer._target_=torch.optim.LBFGS optimizer.lr=0.1 "
            "+optimizer.max_iter=3",
            lambda p: torch.optim.LBFGS(p, 0.1, max_iter=3),
            {},
        ),
    ],
)
def test_regression_equals_a_plain_loop_whatever_the_caller_does(
    overrides, make_optimizer, options
):
    x, _, weights = examples(35)
    y, reused, drawn = 2 * x[:, :2], torch.empty(4), []
    torch.manual_seed(5)
    with OnlineTrainer([*QUICK, *overrides.split()], minibatch_size=10) as trainer:
        for inputs, target, weight in zip(x, y, weights, strict=True):
            drawn.append(torch.rand(1).item())
            with torch.inference_mode():
                trainer.train_on_example(reused.copy_(torch.tensor(inputs)), list(target), weight)
    torch.manual_seed(5)
    assert drawn == [torch.rand(1).item() for _ in x]
    expected, _ = plain_loop(make_optimizer, 10, x, y, weights, outputs=2, **options)
    assert_same_weights(trainer.run, expected)


def test_a_file_of_validation_rows_steers_the_rate_and_stops_the_stream():
    x, y, _ = examples(400)
    np.savez("contrary.npz", x=x, y=(y + 1) % 3)
    overrides = (
        "eval.validation.path=contrary.npz eval.validation.every_n_steps=1 optimizer.lr=0.1 "
        "monitor.early_stopping.patience=3 tracking.log_every_n_steps=1 "
        "scheduler=plateau scheduler.patience=0 eval.test.path=contrary.npz"
    )
    with OnlineTrainer([*QUICK, *overrides.split()], 3, minibatch_size=30) as trainer:
        feed(trainer, x, y)
        assert trainer.stopped
    result = trainer.run.result
    assert (result.stopped["by"], result.steps) == ("early_stopping", result.best_step + 3)
    assert [rate for _, rate in trainer.run.history["train/lr"]][-3:] == [0.1, 0.05, 0.025]
    outputs = trainer.run.model(torch.tensor(x))
    loss = functional.cross_entropy(outputs, torch.tensor((y + 1) % 3))
    assert result.metrics["validation"]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert result.metrics["test"] == result.metrics["validation"]


def test_bad_examples_change_nothing_and_one_good_one_is_enough(capsys):
    refused = [
        ([1, 2], "yes", 1, r"shape \[2\], but the model takes \[3\]"),
        ([1, 2, np.nan], "yes", 1, "NaN"),
        ({"a": 1}, "yes", 1, "must be numbers"),
        ([[1, 2], [3]], "yes", 1, "different lengths"),
        ([1, 2, 3], "Yes", 1, "not in classes: .*'yes'"),
        ([1, 2, 3], [0, 1, 0], 1, "one label"),
        ([1, 2, 3], "yes", "2", "weight must be a number"),
    ]
    with OnlineTrainer(["model.batch_norm=true", "exporter=[torch]"], LABELS) as trainer:
        trainer.train_on_example([1, 2, 3], np.str_("no"))
        for *example, message in refused:
            with pytest.raises(UserError, match=message):
                trainer.train_on_example(*example)
        for y, weight in [(None, 1), (np.nan, 1), ("no", 0), ("no", np.nan), ("no", -1)]:
            trainer.train_on_example([1, 2, 3], y, weight)
    assert (trainer.run.status, trainer.run.result.monitors["phase"]["examples"]) == ("finished", 1)
    assert "skipped 5 example" in capsys.readouterr().err
    with pytest.raises(UserError, match="not open"):
        trainer.train_on_example([1, 2, 3], "no")


@pytest.mark.parametrize(
    ("overrides", "classes", "message"),
    [
        ("optimizer.lrr=1", 2, "optimizer.lr"),
        ("trainer.max_epochs=2", 2, "trainer.max_epochs does not apply"),
        ("data.validation=0.2", 2, "eval.validation.path"),
        ("+eval=eval_on_train", 2, "no rows to score"),
        ("data=digits", 2, "train_on_example"),
        ("scheduler=cosine", 2, "trainer.max_steps"),
        ("data.task=regression", 2, "Leave out classes"),
        ("", None, "looks like a label"),
        ("", [1, "a"], "all text"),
        ("", 1, "2 to 10,000"),
    ],
)
def test_mistakes_are_refused_before_a_run_exists(project, overrides, classes, message):
    with pytest.raises(UserError, match=message), OnlineTrainer(overrides.split(), classes) as t:
        t.train_on_example([1.0], 1)
    assert not list(project.glob("runs/*"))


def test_an_empty_stream_leaves_no_run(capsys):
    with OnlineTrainer(classes=2) as trainer:
        pass
    assert "no example" in capsys.readouterr().err
    with pytest.raises(UserError, match="no run"):
        _ = trainer.run


def read_until(ending, trainer, *columns):
    with trainer:
        feed(trainer, *columns)
        ending()


@pytest.mark.parametrize(
    ("ending", "raised", "status"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "failed"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), KeyboardInterrupt, "interrupted"),
    ],
)
def test_a_fault_or_a_signal_in_the_block_keeps_all_that_was_learned(ending, raised, status):
    x, y, weights = examples(25)
    handler = signal.getsignal(signal.SIGTERM)
    trainer = OnlineTrainer([*QUICK, "optimizer=adam", "optimizer.lr=0.01"], 3, minibatch_size=10)
    with pytest.raises(raised):
        read_until(ending, trainer, x, y, weights)
    assert (trainer.run.status, signal.getsignal(signal.SIGTERM)) == (status, handler)
    expected, _ = plain_loop(lambda p: torch.optim.Adam(p, 0.01), 10, x, y, weights)
    assert_same_weights(trainer.run, expected)


def test_ctrl_c_waits_for_the_update_and_the_caller_may_then_end_normally(project):
    (project / "plugins").mkdir()
    (project / "plugins" / "ctrl_c.py").write_text(CTRL_C)
    with (
        OnlineTrainer([*QUICK, "+monitor=ctrl_c"], 3, minibatch_size=10) as trainer,
        pytest.raises(KeyboardInterrupt),
    ):
        feed(trainer, *examples(50))
    assert (trainer.run.status, trainer.run.steps) == ("finished", 2)


def test_divergence_fails_the_run():
    x, _, _ = examples(200)
    trainer = OnlineTrainer([*QUICK, "optimizer=sgd", "optimizer.lr=1e9"], minibatch_size=2)
    with pytest.raises(RunError, match="diverged"):
        read_until(print, trainer, x, x[:, 0])
    assert trainer.run.status == "failed"


def test_a_second_stream_goes_on_from_the_first_with_its_labels():
    x, y, weights = examples(40)
    labels = [LABELS[index] for index in y]
    overrides = [*QUICK, "optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0"]
    with OnlineTrainer(overrides, LABELS, 10) as first:
        feed(first, x[:20], labels[:20], weights[:20])
    overrides.append("model.init_from=latest")
    with pytest.raises(UserError, match=r"model\.new_head=true"):
        OnlineTrainer(overrides, ["cat", "dog", "fox"])
    with OnlineTrainer(overrides, minibatch_size=10) as second:
        feed(second, x[20:], labels[20:], weights[20:])
    expected, _ = plain_loop(lambda p: torch.optim.SGD(p, 0.1), 10, x, y, weights)
    assert_same_weights(second.run, expected)


@pytest.mark.parametrize(
    "setting",
    ["scheduler=plateau", "monitor.early_stopping.patience=1", "eval.validation.every_n_steps=2"],
)
def test_a_setting_that_can_never_act_gets_a_warning(project, capsys, setting):
    OnlineTrainer([setting], classes=2)
    assert "eval.validation.path" in capsys.readouterr().err
