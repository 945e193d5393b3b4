"""A run keeps the code that it imported, and later commands notice when that has changed."""

import hashlib
import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import pipeline
from pipeline.core.plugin import imports
from pipeline.core.plugin.imports import definition_digest
from pipeline.store import code
from pipeline.store.folder import RunFolder

NET = """\
import torch


class Net(torch.nn.Module):
    def __init__(self, in_features, outputs):
        super().__init__()
        self.body, self.head = torch.nn.Linear(in_features, 4), torch.nn.Linear(4, outputs)

    def forward(self, x):
        from layers.late import activation

        return self.head(activation(self.body(x.flatten(1))))
"""
MODULE = """\
import pytorch_lightning, torch


class Net(pytorch_lightning.LightningModule):
    def __init__(self, in_features, outputs):
        super().__init__()
        self.layer = torch.nn.Linear(in_features, outputs)

    def forward(self, x):
        return self.layer(x.flatten(1))

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def predict_step(self, batch, index):
        return {"score": 2 * self(batch[0])[:, 0]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
"""
LATE = "import torch\n\nactivation = torch.relu\n"
OPTIMIZER = """\
import torch
from pipeline import OptimizerSpec, hookimpl


class Plain(OptimizerSpec):
    lr: float = 0.01

    def build(self, params):
        return torch.optim.SGD(params, lr=self.lr, momentum=0.0)


@hookimpl
def pipeline_components():
    return {"NAME": Plain}
"""
# Edits a file of the project as soon as the first trial has trained.
EDITOR = """\
from pathlib import Path
from pipeline import hookimpl


@hookimpl
def pipeline_run_finished(context):
    file = Path("layers/late.py")
    file.write_text(file.read_text().replace("relu", "tanh"))
"""
TINY = ("trainer=stacked", "trainer.max_steps=4", "exporter=[]", "monitor=[]", "baseline=none")
OWN = (*TINY, "model=custom", "model._target_=net.Net")
SWEEP = ("train", "-m", *OWN, "hydra.sweep.dir=sweep", "trainer.trials_per_stack=1")


def forget_modules():
    """Each command is a new process for a user, but not in these tests."""
    for name in ("net", "layers", "layers.late"):
        sys.modules.pop(name, None)


def edit(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))
    forget_modules()


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def weights(run):
    return RunFolder(run).weights_file().read_bytes()


@pytest.fixture(autouse=True)
def _own_project(project, monkeypatch):
    monkeypatch.setattr("pipeline.sweep.driver.write_report", lambda folder: None)
    Path("layers").mkdir()
    Path("plugins").mkdir()
    Path("net.py").write_text(NET)
    Path("layers/late.py").write_text(LATE)
    Path("never_imported.py").write_text("")
    for name in ("first", "second"):
        Path(f"plugins/{name}_file.py").write_text(OPTIMIZER.replace("NAME", name))
    sys.path.insert(0, str(project))
    yield
    forget_modules()


@pytest.mark.tracked
def test_a_run_keeps_what_it_imported_and_can_train_with_it_again(cli, shared_store):
    from mlflow import MlflowClient

    assert cli("train", *OWN, "optimizer=first", "hydra.run.dir=a").code == 0
    files = ["layers/late.py", "net.py", "plugins/first_file.py", "plugins/second_file.py"]
    result = RunFolder("a").read_result()
    assert result.code == {file: sha256(Path(file).read_text()) for file in files}
    assert result.unused_code == ["plugins/second_file.py"]
    assert all(Path("a/code", file).read_bytes() == Path(file).read_bytes() for file in files)
    client = MlflowClient(shared_store)
    assert json.loads(client.get_run(result.run_id).data.tags["code.sha256"]) == result.code
    assert "code" not in [entry.path for entry in client.list_artifacts(result.run_id)]

    edit("layers/late.py", "relu", "tanh")
    assert cli("rerun", "a", "hydra.run.dir=b").code == 0
    shown = cli("diff", "a", "b").out
    assert ("layers/late.py" in shown, "net.py" in shown) == (True, False)
    assert weights("a") != weights("b")

    edit("plugins/first_file.py", "momentum=0.0", "momentum=0.9")
    Path("plugins/first_file.py").rename("plugins/renamed.py")
    shutil.rmtree("layers")
    assert cli("rerun", "a", "--stored-code", "hydra.run.dir=c").code == 0
    assert (weights("c"), RunFolder("c").read_result().code) == (weights("a"), result.code)
    assert cli("rerun", "a", "-m", "--stored-code", "seed=0", "hydra.sweep.dir=d").code == 0
    assert weights("d/0") == weights("a")

    Path("a/code/net.py").write_text(NET + "# Edited.\n")
    refused = cli("rerun", "a", "--stored-code")
    assert (refused.code, "no true copy of net.py" in refused.err) == (2, True)


def test_the_bytes_are_those_that_were_imported(project, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    imports.watch(project)
    file = Path("layers/late.py")
    importlib.import_module("layers.late")
    written = file.stat().st_mtime_ns
    file.write_text(LATE.replace("relu", "tanh"))
    assert code.snapshot()["layers/late.py"] == LATE.encode()

    # With the same size and time, Python's own cache would give the old code.
    os.utime(file, ns=(written, written))
    forget_modules()
    assert importlib.import_module("layers.late").activation.__name__ == "tanh"
    assert code.snapshot()["layers/late.py"] == file.read_bytes()


def test_a_file_edited_after_an_unseen_import_is_not_taken_for_the_code(project, capsys):
    imports.watch(project / "elsewhere")
    importlib.import_module("net")
    Path("net.py").write_text(NET.replace("x.flatten(1)", "-x.flatten(1)"))
    assert code.snapshot()["net.py"] is None
    assert "net.py has been edited since this process imported it" in capsys.readouterr().err


def test_a_notebooks_class_is_known_by_what_it_does():
    def digest(source):
        members = {"__name__": "__main__"}
        exec(source, members)
        return definition_digest(members["Net"])

    source = "K = 2\ndef f(x): return K * x\nclass Net:\n  def forward(self, x): return f(x)\n"
    assert digest(source) == digest(f"# A comment.\n\n{source}")
    edits = [source, source.replace("K * x", "K + x"), source.replace("K = 2", "K = 3")]
    assert len(set(map(digest, edits))) == 3


def test_a_resume_takes_mended_code_and_records_it(cli):
    assert cli("train", *OWN, "hydra.run.dir=a").code == 0
    edit("layers/late.py", "relu", "tanh")
    assert cli("resume", "a", "trainer.max_steps=8").code == 0
    mended = LATE.replace("relu", "tanh")
    change = {"file": "layers/late.py", "old": sha256(LATE), "new": sha256(mended), "step": 4}
    assert RunFolder("a").read_result().code_changes == [change]
    assert {copy.read_text() for copy in Path("a/code").rglob("late.py")} == {LATE, mended}
    assert pipeline.load("a").model is not None


def test_weights_from_before_an_edit_are_not_kept_for_their_old_score(cli):
    faster = ["trainer.max_steps=36", "optimizer.lr=0.02"]
    assert cli("train", *OWN, *faster, "hydra.run.dir=a").code == 0
    before = pipeline.load("a").objective
    edit("layers/late.py", "relu", "cos")
    assert cli("resume", "a", "trainer.max_steps=48").code == 0
    run = pipeline.load("a")
    step, loss = run.history["validation/loss"][-1]
    assert loss > before
    assert (run.result.best_step, run.objective) == (step, pytest.approx(loss))


def test_edited_code_never_answers_for_a_run(cli):
    import numpy as np

    assert cli("train", *OWN, "hydra.run.dir=a").code == 0
    rows = np.load("a/sample.npy")
    trained = pipeline.load("a").predict(rows)
    edit("net.py", "import torch\n", "import torch  # A comment.\n\nUNUSED = 1\n")
    assert pipeline.load("a").predict(rows).equals(trained)
    shutil.copytree("a", "bare")
    assert cli("export", "a", "exporter=[onnx]").code == 0
    exported = Path("a/export/final/model.onnx").read_bytes()

    edit("layers/late.py", "relu", "cos")
    for command in [
        ("export", "a", "exporter=[onnx]"),
        ("eval", "bare"),
        ("predict", "bare", "a/sample.npy", "-o", "answers.csv"),
    ]:
        refused = cli(*command)
        assert (refused.code, "layers/late.py" in refused.err) == (2, True), command
    with pytest.raises(pipeline.UserError, match=r"layers/late\.py"):
        _ = pipeline.load("a").model
    assert Path("a/export/final/model.onnx").read_bytes() == exported
    answers = pipeline.load("a").predict(rows)
    np.testing.assert_allclose(answers.to_numpy(float), trained.to_numpy(float), atol=1e-4)
    assert "ONNX export answers in its place" in cli("eval", "a").err


@pytest.mark.parametrize(
    "noise",
    ["torch.randn_like(x)", "torch.tensor(np.random.default_rng().random(x.shape)).float()"],
)
def test_a_model_that_draws_random_numbers_is_not_refused(cli, noise):
    source = f"import numpy as np, torch\n\ndef activation(x):\n    return x + 0.1 * {noise}\n"
    Path("layers/late.py").write_text(source)
    assert cli("train", *OWN, "hydra.run.dir=a").code == 0
    assert cli("eval", "a").code == 0
    edit("net.py", "import torch\n", "import torch\n\nUNUSED = 1\n")
    assert cli("eval", "a").code == 0
    edit("layers/late.py", "return x", "return -x")
    assert cli("eval", "a").code == 2


def test_an_edited_predict_step_is_noticed(cli):
    Path("net.py").write_text(MODULE)
    own = ("model=custom", "model._target_=net.Net", "trainer.max_steps=2", "exporter=[]")
    assert cli("train", *own, "hydra.run.dir=a").code == 0
    predict = ("predict", "a", "a/sample.npy", "-o", "answers.csv")
    assert cli(*predict).code == 0
    edit("net.py", "2 * self(", "3 * self(")
    refused = cli(*predict)
    assert (refused.code, "net.py changed" in refused.err) == (2, True)


def test_other_rounding_passes_and_without_outputs_the_models_files_must_be_the_same(cli):
    assert cli("train", *OWN, "optimizer=first", "hydra.run.dir=a").code == 0
    edit("layers/late.py", "torch.relu", "lambda x: torch.relu(x) * (1 + 1e-5)")
    assert cli("eval", "a").code == 0

    edit("layers/late.py", "lambda x: torch.relu(x) * (1 + 1e-5)", "torch.relu")
    Path("a/sample_outputs.safetensors").unlink()
    edit("plugins/first_file.py", "momentum=0.0", "momentum=0.9")
    assert cli("eval", "a").code == 0
    edit("layers/late.py", "relu", "tanh")
    refused = cli("eval", "a")
    assert (refused.code, "layers/late.py changed" in refused.err) == (2, True)


def test_a_sweep_is_extended_only_with_the_code_that_its_trials_used(cli):
    stacked = (*SWEEP[:-1], "optimizer=first", "hydra.launcher.n_jobs=1")
    assert cli(*stacked, "seed=0,1").code == 0
    edit("plugins/second_file.py", "momentum=0.0", "momentum=0.9")
    edit("net.py", "import torch\n", '"""A docstring."""\nimport torch  # A comment.\n')
    assert cli("resume", "sweep", "seed=0,1,2").code == 0
    assert "code" not in pipeline.Sweep("sweep").table

    edit("layers/late.py", "relu", "tanh")
    for command in [("resume", "sweep"), stacked]:
        refused = cli(*command, "seed=0,1,2,3")
        assert (refused.code, "layers/late.py changed" in refused.err) == (2, True)
    assert not Path("sweep/3").exists()

    mixed = cli("resume", "sweep", "seed=0,1,2,3", "--changed-code")
    old, new = (f"layers/late.py@{sha256(s)[:8]}" for s in (LATE, LATE.replace("relu", "tanh")))
    assert (mixed.code, f"{old} in trials 0, 1, 2; {new} in trial 3" in mixed.err) == (0, True)
    assert list(pipeline.Sweep("sweep").table.code) == [old, old, old, new]
    assert cli("resume", "sweep", "seed=0,1,2,3,4").code == 0
    edit("layers/late.py", "tanh", "relu")
    assert cli("resume", "sweep", "seed=0,1,2,3,4,5").code == 2


@pytest.mark.parametrize("name", ["layers.late", "LAYERS.LATE"])
def test_an_edit_while_a_sweep_runs_reaches_no_trial_or_fails_the_sweep(cli, name):
    late = f"activation = __import__('importlib').import_module('{name}'.lower()).activation"
    edit("net.py", "from layers.late import activation", late)
    Path("plugins/editor.py").write_text(EDITOR)
    outcome = cli(*SWEEP, "seed=0,1", "hydra.launcher.n_jobs=1")
    assert "tanh" in Path("layers/late.py").read_text()
    if name.islower():
        assert (outcome.code, Path("sweep/1/code/layers/late.py").read_text()) == (0, LATE)
    else:  # A computed name cannot be foreseen.
        assert (outcome.code, "The trials ran different code" in outcome.err) == (1, True)


def test_a_sweep_is_not_extended_with_another_dataframe(cli):
    import pandas as pd

    from pipeline.api.commands import _with_frame

    def sweep(rows, seeds):
        frame = pd.DataFrame({"x": range(rows), "y": [0, 1] * (rows // 2)})
        given = [*TINY, "data.target=y", "hydra.sweep.dir=sweep", f"seed={seeds}"]
        with _with_frame(given, frame) as overrides:
            return cli("train", "-m", *overrides)

    assert sweep(60, "0").code == 0
    refused = sweep(62, "0,1")
    assert (refused.code, "not the same DataFrame" in refused.err) == (2, True)
    assert sweep(60, "0,1").code == 0


def test_a_comparison_is_extended_only_with_the_code_that_its_runs_used(cli, monkeypatch):
    monkeypatch.setattr("pipeline.compare.start.write_report", lambda *_: None)
    fixed = ("first.lr=0.01", "second.lr=0.02", "--trials", "1", "--seeds", "2", "-o", "both")
    small = ("model=linear", "trainer.max_steps=2", "hydra.launcher.n_jobs=1")
    started = cli("compare", "first", "second", *TINY, *small, *fixed)
    assert started.code == 0, started.err
    before = json.loads(Path("both/comparison.json").read_text())
    edit("plugins/second_file.py", "momentum=0.0", "momentum=0.9")
    refused = cli("resume", "both", "--seeds", "3")
    assert (refused.code, "plugins/second_file.py changed" in refused.err) == (2, True)
    assert json.loads(Path("both/comparison.json").read_text()) == before

    mixed = cli("resume", "both", "--seeds", "3", "--changed-code")
    assert (mixed.code, "mix versions of the project's code" in mixed.err) == (0, True)
    versions = pipeline.ComparisonResults("both").trials.groupby("optimizer").code.nunique()
    assert versions.to_dict() == {"first": 1, "second": 2}
