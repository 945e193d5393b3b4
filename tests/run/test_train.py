import json
import sys

import numpy as np
import pytest
import torch
import yaml
from plain_training import assert_same_run, last_weights, plain_loop, save_rows
from sklearn.metrics import accuracy_score, log_loss

import pipeline
from pipeline.components.trainers.supervisor import RunSupervisor

NETWORK = """
from torch import nn

def network():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))
"""


def test_the_default_run(cli, project):
    outcome = cli("train")
    assert (outcome.code, outcome.err) == (0, "")
    assert "\x1b" not in outcome.out
    (folder,) = project.glob("runs/2*")
    result = json.loads((folder / "result.json").read_text())
    assert (result["format"], result["status"], result["error"]) == (3, "finished", None)
    assert result["metrics"]["test"]["accuracy"] >= 0.95
    assert result["metrics"]["test"]["rows"] == 180
    assert result["objective"] == result["metrics"]["validation"]["loss"]
    assert result["exports"]["final"]["onnx"] == "export/final/model.onnx"
    assert result["exports"]["final"]["mlflow"] == "export/final/mlflow"
    for path in [*result["exports"]["final"].values(), "model.safetensors"]:
        assert (folder / path).exists()
        assert path in outcome.out
    assert yaml.safe_load((folder / "config.yaml").read_text())["optimizer"]["name"] == "adamw"
    history = pipeline.load("latest").history
    assert min(history["validation/loss"], key=lambda point: point[1]) == (
        result["best_step"],
        result["objective"],
    )
    assert len(history["test/loss"]) == 1
    assert 0.05 < result["baselines"]["constant"]["test"]["accuracy"] < 0.15
    assert (outcome.out.count("\n  constant "), result["warnings"]) == (2, [])


def test_a_model_that_is_no_better_than_a_constant_is_told_so(cli, project):
    outcome = cli("train", "optimizer.lr=0", "trainer.max_steps=1", "exporter=[]")
    (warning,) = pipeline.load("latest").result.warnings
    assert "no better than a constant on test" in warning
    assert f"warning: {warning}" in outcome.out


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        ([], {}),
        (["trainer.gradient_clip_val=0.1"], {"clip": 0.1}),
        (
            ["trainer.precision=bf16-mixed", "trainer.gradient_clip_val=0.1"],
            {"clip": 0.1, "autocast": torch.bfloat16},
        ),
    ],
)
def test_a_run_is_the_plain_loop(project, overrides, options):
    (project / "mine.py").write_text(NETWORK)
    rows = [*save_rows(), "data.shuffle=false", "data.standardize=false", "data.batch_size=16"]
    model = ["model=custom", "model._target_=mine.network", "optimizer.weight_decay=0.1"]
    whole = ["data.validation=0", "data.test=0", "trainer.max_epochs=3", "seed=5"]
    run = pipeline.train([*rows, *model, *whole, *overrides])

    torch.manual_seed(5)
    network = sys.modules["mine"].network()
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, weight_decay=0.1, fused=True)
    x, y = (torch.from_numpy(np.load("rows.npz")[name]) for name in "xy")
    plain_loop(network, optimizer, x, y, batch_size=16, epochs=3, **options)
    assert run.steps == 21
    torch.testing.assert_close(last_weights(run.path), network.state_dict(), rtol=0, atol=1e-7)


def test_half_precision_clips_unscaled_gradients(project):
    common = [*save_rows(), "optimizer=sgd", "optimizer.lr=0.5", "trainer.max_steps=5"]
    common += ["trainer.gradient_clip_val=0.05"]
    half, full = (pipeline.train([*common, f"trainer.precision={p}"]) for p in ("16-mixed", 32))
    torch.testing.assert_close(last_weights(half.path), last_weights(full.path), rtol=0, atol=2e-3)


def test_a_compiled_run_matches_and_keeps_plain_names(project):
    common = [*save_rows(rows=80), "model=linear", "data.batch_size=32", "trainer.max_steps=4"]
    common += ["trainer.gradient_clip_val=0.1"]
    compiled, eager = (pipeline.train([*common, f"trainer.compile={c}"]) for c in (True, False))
    torch.testing.assert_close(last_weights(compiled.path), last_weights(eager.path))


def test_the_test_metrics_are_those_of_the_kept_weights(project):
    held = np.random.default_rng(1).normal(size=(37, 6)).astype(np.float32)
    rows = save_rows(x_test=held, y_test=held[:, :3].argmax(1))
    run = pipeline.train([*rows, "optimizer.lr=0.02", "monitor.early_stopping.patience=3"])
    assert run.result.best_step < run.steps
    answers = run.predict(held)
    labels, scores = held[:, :3].argmax(1), run.metrics["test"]
    assert scores["accuracy"] == pytest.approx(accuracy_score(labels, answers["prediction"]))
    assert scores["loss"] == pytest.approx(log_loss(labels, answers.iloc[:, 1:]), abs=1e-5)


def test_the_seed_decides_the_weights_and_not_the_split(project):
    common = [*save_rows(), "model.dropout=0.2", "trainer.max_epochs=2", "data.batch_size=16"]
    first, again, other = (pipeline.train([*common, f"seed={seed}"]) for seed in (0, 0, 1))
    assert len({first.path, again.path, other.path}) == 3
    assert_same_run(again.path, first.path)
    assert other.objective != first.objective
    assert (other.path / "schema.json").read_text() == (first.path / "schema.json").read_text()


@pytest.mark.parametrize(("steps", "epochs", "taken"), [(4, 9, 4), (90, 2, 2), (102, "null", 102)])
def test_the_first_limit_ends_training(project, steps, epochs, taken):
    limits = [f"trainer.max_steps={steps}", f"trainer.max_epochs={epochs}", "monitor=[]"]
    one_batch = [*save_rows(), "model=linear", "data.validation=0", "data.batch_size=101"]
    assert pipeline.train([*one_batch, *limits]).steps == taken


def test_train_never_overwrites_a_run(cli, project):
    command = ["train", *save_rows(), "trainer.max_steps=1", "hydra.run.dir=here"]
    assert cli(*command).code == 0
    before = (project / "here/result.json").read_text()
    outcome = cli(*command)
    assert outcome.code == 2
    assert "pipeline resume here" in outcome.err
    assert (project / "here/result.json").read_text() == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("override", ["trainer.accelerator=gpu", "trainer.devices=[0,1]"])
def test_an_absent_device_is_refused(cli, project, override):
    outcome = cli("train", override)
    assert outcome.code == 2
    assert override.partition("=")[0] in outcome.err
    assert not list(project.glob("runs/*/"))


def test_a_fault_in_users_code_keeps_its_traceback(cli, project):
    (project / "mine.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    calls = 0\n"
        "    def forward(self, x):\n"
        "        self.calls += 1\n"
        "        return super().forward(x) * (1 / (self.calls < 20))\n"
    )
    model = ["model=custom", "model._target_=mine.Net", "+model._args_=[6,3]"]
    outcome = cli("train", *save_rows(), *model, "hydra.run.dir=here", "monitor=[]")
    assert outcome.code == 1
    assert 'mine.py", line 6' in outcome.err
    assert 'mine.py", line 6' in (project / "here/traceback.txt").read_text()
    result = pipeline.load("here").result
    assert (result.status, result.error) == ("failed", "ZeroDivisionError: division by zero")


def test_a_breakpoint_in_a_plugin_gets_its_frame(project, monkeypatch):
    (project / "plugins").mkdir()
    (project / "plugins/stop.py").write_text(
        "from pipeline import Monitor, MonitorSpec, hookimpl\n"
        "class Watch(Monitor):\n"
        "    def on_step(self, report):\n"
        "        breakpoint()\n"
        "class Spec(MonitorSpec):\n"
        "    def build(self, context):\n"
        "        return Watch()\n"
        "@hookimpl\n"
        "def pipeline_components():\n"
        "    return {'watch': Spec}\n"
    )
    seen = []
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: seen.append(sys._getframe(1).f_locals["report"].step)
    )
    pipeline.train([*save_rows(), "+monitor=watch", "trainer.max_steps=2"])
    assert seen == [1, 2]


@pytest.mark.parametrize(
    ("override", "threads"),
    [("model=mlp", 1), ("model=cnn", 2), ("model.hidden=[2000]", 2), ("trainer.threads=2", 2)],
)
def test_a_small_dense_network_takes_one_thread(project, monkeypatch, override, threads):
    seen, step = [], RunSupervisor.step
    monkeypatch.setattr("pipeline.run.parts.allowed_cores", lambda: 2)
    monkeypatch.setattr(
        RunSupervisor, "step", lambda *a, **k: seen.append(torch.get_num_threads()) or step(*a, **k)
    )
    torch.set_num_threads(2)
    try:
        unscored = ["data.validation=0", "data.test=0", "exporter=[]"]
        pipeline.train([override, "trainer.max_steps=1", *unscored])
        assert (seen, torch.get_num_threads()) == ([threads], 2)
    finally:
        torch.set_num_threads(1)
