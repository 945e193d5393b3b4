"""Eval specs in whole runs."""

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file
from sklearn import metrics as sk

import pipeline

DATA = ["data=arrays", "data.path=data.npz", "data.batch_size=20", "data.standardize=false"]
SMALL = [*DATA, "model.hidden=[8]", "optimizer.lr=0.01", "trainer.max_epochs=3"]
NOISY_METRIC = """
import random

import numpy as np
import torch
import torchmetrics

from pipeline import EvalSpec, hookimpl


class Doubt(torchmetrics.MeanMetric):
    higher_is_better = False

    def update(self, predictions, targets):
        torch.rand(1), np.random.rand(), random.random()
        super().update(1 - predictions.amax(1))


class Doubting(EvalSpec):
    '''Scores doubt too.'''

    split: str = "validation"

    def build_metrics(self, context):
        return {"doubt": Doubt()}


@hookimpl
def pipeline_components():
    return {"doubting": Doubting}
"""


@pytest.fixture
def rows(project):
    """Five batches of training rows, and a file whose labels are the other way round."""
    x = np.random.default_rng(0).normal(size=(180, 4)).astype(np.float32)
    y = np.where(x[:, 0] + x[:, 1] > 0, ">50K", "<=50K")
    spans = {"": slice(100), "_validation": slice(100, 140), "_test": slice(140, 180)}
    parts = {name: (x[span], y[span]) for name, span in spans.items()}
    np.savez(
        "data.npz", **{k + n: v for n, p in parts.items() for k, v in zip("xy", p, strict=True)}
    )
    np.savez("flipped.npz", x=-x[100:140], y=y[100:140])
    (project / "plugins").mkdir()
    (project / "plugins" / "doubting.py").write_text(NOISY_METRIC)
    return parts


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr("pipeline.core.charts.draw.save_chart", lambda *_: None)


def steps(run, key):
    return [step for step, _ in run.history[key]]


def chances(run, x):
    return run.predict(x).iloc[:, 1:].to_numpy()


@pytest.mark.tracked
def test_each_spec_has_its_own_rows_metrics_cadence_and_export(rows):
    run = pipeline.train(
        [
            *SMALL,
            *["exporter=[torch]", "export_name=best", "+eval=eval_on_train"],
            *["eval.eval_on_train.sample_1_of_n=3", "eval.eval_on_train.every_n_steps=4"],
            "eval.test.metrics=[auroc,{name:recall,average:none}]",
            *["+eval.flipped.path=flipped.npz", "+eval.flipped.export=true"],
            "+eval.flipped.every_n_steps=1",
        ]
    )
    assert steps(run, "validation/accuracy") == [5, 10, 15]
    assert steps(run, "eval_on_train/loss") == [4, 8, 12, 15]
    assert steps(run, "test/auroc") == [15]

    x, y = (part[::3] for part in rows[""])
    on_train = run.metrics["eval_on_train"]
    assert (on_train["rows"], on_train["loss"]) == pytest.approx(
        (34, sk.log_loss(y, chances(run, x))), rel=1e-5
    )
    x, y = rows["_test"]
    test = run.metrics["test"]
    assert test["auroc"] == pytest.approx(sk.roc_auc_score(y, chances(run, x)[:, 1]))
    recalls = sk.recall_score(y, run.predict(x)["prediction"], average=None)
    assert [test["recall_<=50K"], test["recall_>50K"]] == pytest.approx(recalls)

    x, y = rows["_validation"]
    for name, spec, inputs in [("best", "validation", x), ("best_flipped", "flipped", -x)]:
        program = torch.export.load(run.exports[name]["torch"]).module()
        loss = sk.log_loss(y, program(torch.from_numpy(inputs))["probabilities"].detach())
        assert loss == pytest.approx(min(v for _, v in run.history[f"{spec}/loss"]), rel=1e-5)
        assert (loss == pytest.approx(run.metrics[spec]["loss"], rel=1e-5)) == (name == "best")

    client = MlflowClient()
    plots = {item.path for item in client.list_artifacts(run.run_id, "plots")}
    assert plots == {f"plots/{name}.png" for name in run.metrics}
    assert (
        sum(key.startswith("test/recall") for key in client.get_run(run.run_id).data.metrics) == 2
    )


def test_evaluating_never_changes_training(rows, undrawn):
    common = [*SMALL, "model.dropout=0.5", "model.batch_norm=true", "objective=train/loss"]
    bare = pipeline.train([*common, "exporter=[]", "eval=[]", "monitor=[]"])
    busy = pipeline.train(
        [
            *common,
            *["exporter=[]", "eval=[validation,test,eval_on_train,doubting]"],
            *["eval.doubting.every_n_steps=1", "eval.eval_on_train.every_n_steps=2"],
        ]
    )
    assert len(busy.history["doubting/doubt"]) == 15
    assert bare.history["train/loss"] == busy.history["train/loss"]
    ours, theirs = (load_file(run.path / "model.safetensors") for run in (bare, busy))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("objective", "pick"),
    [("validation/f1", max), ("doubting/doubt", min)],
    ids=["stock", "plugin"],
)
def test_the_objective_follows_its_metrics_direction(rows, undrawn, objective, pick):
    run = pipeline.train([*SMALL, "exporter=[]", "+eval=doubting", f"objective={objective}"])
    values = [value for _, value in run.history[objective]]
    assert min(values) < max(values)
    assert run.result.direction == pick.__name__
    assert (run.result.best_step, run.objective) == pick(run.history[objective], key=lambda p: p[1])
    doubt = 1 - chances(run, rows["_validation"][0]).max(1).mean()
    assert run.metrics["doubting"]["doubt"] == pytest.approx(doubt, rel=1e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective=test/accuracy", "selects nothing"),
        ("eval.test.every_n_steps=5", "selects nothing"),
        ("eval.test.export=true", "selects nothing"),
        ("monitor.early_stopping.metric=test/loss", "selects nothing"),
        ("monitor.early_stopping.metric=accuracy", "validation/accuracy"),
        ("monitor.early_stopping.metric=validation/acuracy", "Did you mean 'accuracy'"),
        ("eval.validation.metrics=[f2]", "there is no metric 'f2'"),
        ("+eval.shifted.path=absent.npz", "absent.npz"),
        ("+eval.shifted.export=true", "eval.shifted has no rows"),
    ],
)
def test_a_mistake_is_refused_before_a_run_exists(rows, cli, project, override, message):
    outcome = cli("train", *SMALL, override)
    assert outcome.code == 2
    assert message in outcome.err
    assert not list(project.rglob("result.json"))
