"""What a run folder can do by itself."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from mlflow import MlflowClient
from mlflow.pyfunc import load_model
from sklearn.metrics import accuracy_score, log_loss, root_mean_squared_error
from stored_runs import StoredRun, array_run, table_run

import pipeline
from pipeline import UserError
from pipeline.store import tracking
from pipeline.store.tensors import write_weights

PLUGINS = """
import numpy as np
from torch import nn
from pipeline import ArrayDataSpec, ModelSpec, MonitorSpec, OptimizerSpec, hookimpl

class Rows(ArrayDataSpec):
    def arrays(self):
        return np.load("data.npz")

class Net(ModelSpec):
    def build(self, context):
        return nn.Sequential(nn.Linear(context.input_shape[0], context.outputs), nn.Tanh())

class Steps(OptimizerSpec):
    def build(self, params): ...

class Watch(MonitorSpec):
    def build(self, context): ...

@hookimpl
def pipeline_components():
    return {"rows": Rows, "net": Net, "steps": Steps, "watch": Watch}
"""


@pytest.fixture
def plugins(project):
    Path("plugins").mkdir()
    Path("plugins/mine.py").write_text(PLUGINS)


def last_scores(run):
    return json.loads((run.path / "evaluations.jsonl").read_text().splitlines()[-1])["metrics"]


def unseen(**counts):
    line = "warning: {}: column 'shop': {} rows with a category that training did not have.\n"
    return "".join(line.format(*item) for item in counts.items())


def test_a_record_is_read_without_torch_and_predicting_or_a_stack_needs_little_more(project):
    stored, _ = table_run()
    stored.folder.update(steps=7, objective=0.25, objective_name="validation/loss")
    script = """
import sys, pipeline
print(repr(pipeline.load("latest")), "torch" in sys.modules)
from pipeline.cli import main
main(["predict", "latest", "data.csv", "-o", "out.csv"])
print(sys.modules.keys() & {"pytorch_lightning", "torchmetrics", "mlflow"})
import numpy
numpy.savez("rows.npz", x=numpy.eye(20), y=numpy.arange(20) % 2)
short = ["trainer=stacked", "trainer.max_steps=2", "exporter=[]", "hydra.run.dir=stacked"]
pipeline.train(["data=arrays", "data.path=rows.npz", *short])
print("heavy:", *{"pytorch_lightning", "lightning", "torch._dynamo"} & sys.modules.keys())
main(["eval", "one"])
print("pytorch_lightning" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    in_predict = "warning: column 'shop': 34 rows with a category that training did not have.\n"
    assert done.stderr == in_predict + unseen(validation=8, test=11)
    assert lines[0] == "<Run runs/one: finished, 7 steps, validation/loss 0.2500> False"
    assert (lines[2], lines[-1]) == ("set()", "False")
    assert "heavy:" in lines


def test_the_model_has_the_kept_weights_and_leaves_the_random_state(project):
    stored, _ = array_run(np.arange(40) % 2)
    state = torch.get_rng_state()
    model = pipeline.load(stored.path).model
    assert torch.equal(state, torch.get_rng_state())
    assert not model.training
    torch.testing.assert_close(model.state_dict(), stored.model.state_dict(), rtol=0, atol=0)


def test_a_run_without_weights_says_how_to_finish_it(project):
    stored, x = array_run(np.arange(40) % 2)
    stored.folder.weights_file().unlink()
    stored.folder.update(status="interrupted")
    with pytest.raises(UserError, match="pipeline resume runs/one"):
        pipeline.load("latest").predict(x)


def test_the_weights_of_an_unfinished_run_come_with_a_warning(cli):
    stored, _ = array_run(np.arange(40) % 2)
    stored.folder.update(status="interrupted")
    outcome = cli("predict", "latest", "data.npz", "-o", "out.csv")
    assert (outcome.code, "best weights so far" in outcome.err) == (0, True)


@pytest.mark.tracked
def test_a_trained_run_is_scored_as_before_and_registered_later(cli, shared_store):
    Path("drawn.py").write_text(
        "import torch\n"
        "def rows():\n"
        "    x = torch.randn(100, 3)\n"
        "    return torch.utils.data.TensorDataset(x, x.sum(1))\n"
    )
    data = ["data=custom", "data._target_=drawn.rows"]
    trained = pipeline.train([*data, "model=linear", "trainer.max_steps=2", "exporter=[]"])
    trained.path.rename("moved")
    run = pipeline.load("moved")
    assert cli("eval", "moved").code == 0
    assert last_scores(run) == run.metrics

    outcome = cli("export", "moved", "exporter=[mlflow]", "exporter.mlflow.register_as=sums")
    assert (outcome.code, outcome.err) == (0, "")
    client = MlflowClient(shared_store, shared_store)
    (version,) = client.search_model_versions("name = 'sums'")
    assert version.run_id == run.run_id
    place = client.get_model_version_download_uri("sums", version.version)
    x = np.eye(3, dtype=np.float32)
    np.testing.assert_allclose(load_model(place).predict(x), run.predict(x), atol=1e-5)


def test_absent_plugins_do_not_matter_and_onnx_stands_in_for_the_model(plugins, cli):
    random = np.random.default_rng(0)
    x, y = random.normal(50, 20, (60, 5)), random.normal(500, 30, 60)
    np.savez("data.npz", x=x, y=y)
    stored = StoredRun(
        "data=rows", "model=net", "optimizer=steps", "+monitor=watch", "exporter=[onnx]"
    )
    expected = (
        stored.outputs(x)[:, 0] * stored.schema.target_scale[0] + stored.schema.target_mean[0]
    )
    assert stored.export() == {}
    shutil.rmtree("plugins")
    np.testing.assert_allclose(
        pipeline.load("latest").predict(x)["prediction"], expected, atol=1e-3
    )
    outcome = cli("eval", "latest", "+eval.all.path=data.npz")
    assert "skipped validation and test" in outcome.err
    assert last_scores(stored)["all"]["rmse"] == pytest.approx(root_mean_squared_error(y, expected))
    outcome = cli("export", "latest")
    assert (outcome.code, "needs the plugin model=net" in outcome.err) == (2, True)
    stored.folder.update(exports={"final": {}})  # As when a later export of newer weights fails.
    with pytest.raises(UserError, match=r"(?s)needs the plugin model=net.*no ONNX export"):
        pipeline.load("latest").predict(x)


def test_the_mlflow_export_stands_in_for_a_tables_absent_class(project):
    Path("nets.py").write_text("from torch.nn import Linear")
    stored, rows = table_run("model=custom", "model._target_=nets.Linear", "exporter=[mlflow]")
    assert stored.export() == {}
    expected = pipeline.load("latest").predict(rows)
    Path("nets.py").unlink()
    del sys.modules["nets"]
    pd.testing.assert_frame_equal(pipeline.load("latest").predict(rows), expected, atol=1e-5)
    with pytest.raises(UserError, match="no module 'nets'"):
        _ = pipeline.load("latest").model


def test_eval_scores_new_rows_and_keeps_the_training_record(cli):
    stored, rows = table_run()
    record = {path: path.read_bytes() for path in stored.path.iterdir()}
    outcome = cli("eval", "latest", "+eval.all.path=data.csv")
    assert (outcome.code, outcome.err) == (0, unseen(validation=8, test=11, all=34))
    assert [line.split()[0] for line in outcome.out.splitlines()[1:4]] == [
        "validation",
        "test",
        "all",
    ]
    answers, labels = pipeline.load("latest").predict(rows), pd.read_csv("data.csv")["label"]
    scores = last_scores(stored)["all"]
    assert scores["accuracy"] == pytest.approx(accuracy_score(labels, answers.pop("prediction")))
    assert scores["loss"] == pytest.approx(log_loss(labels, answers), abs=1e-5)
    assert all(path.read_bytes() == content for path, content in record.items())


def test_eval_with_data_that_has_moved_or_changed(cli):
    stored, _ = table_run()
    cli("eval", "latest")
    before = last_scores(stored)
    Path("data.csv").rename("moved.csv")
    outcome = cli("eval", "latest")
    assert (outcome.code, "set data.path" in outcome.err) == (2, True)
    assert cli("eval", "latest", "data.path=moved.csv").err == unseen(validation=8, test=11)
    assert last_scores(stored) == before

    pd.read_csv("moved.csv")[:-20].to_csv("data.csv", index=False)
    outcome = cli("eval", "latest")
    assert (outcome.code, "data differs" in outcome.err) == (2, True)
    outcome = cli("eval", "latest", "data.path=data.csv")
    assert (outcome.code, "warning: the data differs" in outcome.err) == (0, True)
    assert cli("eval", "latest", "+eval.new.path=moved.csv").code == 0
    assert list(last_scores(stored)) == ["new"]


def test_bad_overrides_are_named(cli):
    array_run(np.arange(40) % 2)
    for command, override, problem in [
        ("eval", "model.dropout=0.5", "Only these can change: eval, data."),
        ("eval", "eval.test.metric=[f1]", "Did you mean 'eval.test.metrics'?"),
        ("eval", "+eval.new.path=absent.npz", "no file 'absent.npz'"),
        ("export", "exporter=[onx]", "Did you mean 'onnx'?"),
        ("export", "export_name=../out", "export_name"),
        ("export", "exporter=[]", "has no exporter"),
    ]:
        outcome = cli(command, "latest", override)
        assert (outcome.code, problem in outcome.err) == (2, True), outcome.err


def test_export_adds_formats_and_names_for_each_set_of_weights(cli, monkeypatch):
    mirrored = []
    monkeypatch.setattr(
        tracking, "update", lambda folder, *_, hide: mirrored.append(folder.read_result())
    )
    stored, x = array_run(np.arange(40) % 2, "model=linear", "exporter=[]", "+eval=eval_on_train")
    stored.folder.update(exports={"final": {"other": "export/final/other"}})
    flipped = {name: -value for name, value in stored.model.state_dict().items()}
    write_weights(stored.folder.weights_file("eval_on_train"), flipped)
    with stored.folder.owned():
        assert "in use" in cli("export", "latest", "exporter=[torch]").err
    outcome = cli("export", "latest", "exporter=[torch]")
    assert "runs/one/export/final/model.pt2" in outcome.out
    exports = pipeline.load("latest").exports
    assert list(exports["final"]) == ["other", "torch"]
    for name, sign in (("final", 1), ("final_eval_on_train", -1)):
        logits = torch.export.load(exports[name]["torch"]).module()(torch.tensor(x))["logits"]
        np.testing.assert_allclose(logits.detach(), sign * stored.outputs(x), atol=1e-5)
    assert cli("export", "latest", "exporter=[torch]", "export_name=v2").code == 0
    assert list(mirrored[-1].exports) == [*exports, "v2", "v2_eval_on_train"]
