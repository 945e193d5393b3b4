"""Verification, failures, and what is left on disk."""

import contextlib
import copy
import shutil

import mlflow.pyfunc
import numpy as np
import pytest
import torch
from stored_runs import array_run
from torch import nn

from pipeline import ExporterSpec
from pipeline.components.export.write import write_exports
from pipeline.store.folder import RunFolder


class Plain(ExporterSpec):
    """Writes a folder, and reloads as the network plus an error at one batch size."""

    file: str = "plain"
    text: str = "good"
    error: float = 0.0
    at_size: int = 37

    def export(self, context):
        (context.path / self.file).mkdir()
        (context.path / self.file / "text").write_text(self.text)
        if self.text == "fault":
            raise KeyError("a fault in the plugin")
        return None if self.text == "no path" else context.path / self.file

    def reload(self, path, context):
        def predict(rows, inputs):
            assert len(rows) == len(inputs)
            scale = context.model(context.inputs).abs().max()
            return context.model(inputs) + scale * self.error * (len(rows) == self.at_size)

        return predict


@pytest.fixture(scope="module")
def _stored(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("stored")):
        return array_run(np.resize(["a", "b"], 30), "model=linear")[0]


@pytest.fixture
def run(_stored, project):
    run = copy.copy(_stored)
    run.model = copy.deepcopy(_stored.model)
    run.folder = RunFolder(shutil.copytree(_stored.path, project / "run"))
    run.path = run.folder.path
    return run


def export(run, **exporters):
    config = run.config.model_copy(update={"exporter": exporters})
    return write_exports(run.folder, config, run.schema, run.model, "final")


def on_disk(run):
    home = run.folder.exports
    return {str(p.relative_to(home)): p.read_text() for p in home.rglob("*") if p.is_file()}


@pytest.mark.parametrize("size", [1, 2, 37])
def test_a_mismatch_at_any_batch_size_keeps_the_earlier_export(run, size):
    assert export(run, plain=Plain(error=5e-5, at_size=size)) == (
        {"plain": "export/final/plain"},
        {},
    )
    paths, errors = export(run, plain=Plain(text="bad", error=2e-4, at_size=size))
    assert paths == {}
    assert f"differs from the trained model at batch size {size}" in errors["plain"]
    assert on_disk(run) == {"final/plain/text": "good"}


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (
            lambda outputs: {"prediction": np.array(["b", "a"])[outputs.argmax(1).numpy()]},
            "predicts",
        ),
        (lambda outputs: {"label": outputs}, "no `prediction`"),
        (lambda outputs: outputs[0], "has shape"),
        (lambda outputs: outputs * np.nan, "off by nan"),
    ],
)
def test_wrong_answers_are_named(run, answer, problem):
    class Wrong(Plain):
        def reload(self, path, context):
            return lambda rows, inputs: answer(context.model(inputs))

    assert problem in export(run, wrong=Wrong())[1]["wrong"]


def test_one_failure_does_not_stop_the_others(run):
    paths, errors = export(
        run,
        fault=Plain(text="fault"),
        no_path=Plain(text="no path"),
        good=Plain(),
        clash=Plain(text="second"),
    )
    assert paths == {"good": "export/final/plain"}
    assert errors["fault"].startswith("KeyError: 'a fault in the plugin'")
    assert __file__ in errors["fault"]
    assert "must return a file or folder" in errors["no_path"]
    assert errors["clash"] == "exporter=good has already written plain."
    assert on_disk(run) == {"final/plain/text": "good"}


def test_the_next_export_mends_a_kill_between_two_renames(run):
    export(run, plain=Plain())
    staging = run.folder.exports / ".final.partial"
    (staging / "new/plain").mkdir(parents=True)
    (staging / "new/plain/text").write_text("half")
    (staging / "old").mkdir()
    (run.folder.exports / "final/plain").rename(staging / "old/plain")
    export(run, plain=Plain(text="fault"))
    assert on_disk(run) == {"final/plain/text": "good"}
    export(run, plain=Plain(text="newer"))
    assert on_disk(run) == {"final/plain/text": "newer"}


def test_without_a_sample_the_cause_is_given_once(run):
    (run.path / "sample.npy").unlink()
    errors = run.export()
    assert list(errors) == ["torch", "onnx", "mlflow"]
    assert "no sample input" in errors.pop("torch")
    assert set(errors.values()) == {"for the same reason as torch."}


def test_a_model_that_answers_nan_is_not_exported(run):
    for parameter in run.model.parameters():
        parameter.data.fill_(np.nan)
    assert "answers NaN" in export(run, plain=Plain())[1]["plain"]


def test_a_model_that_cannot_be_traced_is_tried_once_and_its_line_is_shown(run, capfd):
    calls = []

    class Branching(nn.Module):
        def forward(self, x):
            calls.append(x)
            return x[:, :2] if x.sum() > 0 else x[:, 2:4]

    run.model = Branching()
    errors = run.export()
    assert len(calls) == 2  # One plain call, and one trace.
    assert list(errors) == ["torch", "onnx", "mlflow"]
    assert "if x.sum() > 0" in errors["torch"]
    assert errors["torch"].count("\n") < 6
    assert capfd.readouterr() == ("", "")


def test_rounding_in_an_answer_near_zero_is_no_mismatch(run):
    class Rounded(Plain):
        def reload(self, path, context):
            return lambda rows, inputs: context.model(inputs) + 1e-7

    class ZeroOnTheFirstRow(nn.Module):
        def forward(self, x):
            return (x - x[0])[:, :2]

    run.model = ZeroOnTheFirstRow()
    assert export(run, rounded=Rounded())[1] == {}


def test_len_of_the_batch_is_traced_and_the_mlflow_model_falls_back_on_torch(run):
    class Exotic(nn.Module):
        def forward(self, x):
            return torch.special.i0e(x.view(len(x), -1)[:, :2])

    run.model = Exotic()
    errors = run.export()
    assert list(errors) == ["onnx"]
    assert "i0e" in errors["onnx"]
    assert "torch==" in (run.exports["mlflow"] / "requirements.txt").read_text()
    x = run.data.sample
    answers = mlflow.pyfunc.load_model(str(run.exports["mlflow"])).predict(x)
    assert answers["prediction"].tolist() == ["ab"[i] for i in run.outputs(x).argmax(1)]


def test_a_model_with_no_known_task_exports_its_forward_with_its_small_constants(run):
    class TwoHeads(nn.Module):
        def forward(self, x):
            return {"code": x[:, :3], "size": x.sum(1), "tiny": (x - x)[:, 0] + 1e-8}

    run.model = TwoHeads()
    run.schema = run.schema.model_copy(update={"task": None, "labels": (), "outputs": 0})
    assert run.export() == {}
    x = run.data.sample
    answers = mlflow.pyfunc.load_model(str(run.exports["mlflow"])).predict(x)
    inputs = (x - np.array(run.schema.input_mean)) / run.schema.input_scale
    np.testing.assert_allclose(answers["prediction"], inputs[:, :3], atol=1e-5)
    np.testing.assert_allclose(answers["output_1"], inputs.sum(1), atol=1e-5)
    np.testing.assert_allclose(answers["output_2"], 1e-8)


def test_a_model_that_cannot_be_exported_is_refused_before_training(cli, project):
    (project / "nets.py").write_text(
        "from torch import nn\n"
        "class Branching(nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x.flatten(1) * (2 if x.sum() > 0 else 1))\n"
    )
    model = ["model=custom", "model._target_=nets.Branching", "trainer.max_steps=1"]
    outcome = cli("train", *model, "exporter=[torch]")
    assert outcome.code == 2
    assert "exporter=torch would fail after training" in outcome.err
    assert "nets.py" in outcome.err
    assert not list(project.rglob("result.json"))
    outcome = cli("train", *model, "~exporter.mlflow")
    assert (outcome.code, "skipped the default exports torch, onnx: " in outcome.err) == (0, True)
