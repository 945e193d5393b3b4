"""Several targets, baselines and averages over absent classes, against scikit-learn."""

import functools
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from tables import assert_same, load, whole

import pipeline
from pipeline.components.data.splits import TensorSplit
from pipeline.components.evaluation.baseline import check_baseline, lost_to, score_baselines
from pipeline.components.evaluation.evaluator import Evaluator
from pipeline.components.models.loss import build_loss
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import DataContext, Schema
from pipeline.core.plugin.evaluation import EvalSpec
from pipeline.run.saved.export import export_run
from pipeline.store.folder import RunFolder

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(300, 3)).round(3)
WEIGHTS = RANDOM.integers(1, 5, 300).astype(np.float32)
TAGS = X[:, :2] > [0, 0.5]
MODEL = SimpleNamespace(loss=None)


def evaluator(split, schema, **spec):
    spec = EvalSpec(split="test", **spec)
    return Evaluator("test", spec, split, schema, build_loss(MODEL, schema), 200)


def macro(truth, hard, soft, weights):
    """From columns of 1 and 0, one for each class that is there."""
    options = {"average": "macro", "sample_weight": weights}
    return {
        "f1": sk.f1_score(truth, hard, **options),
        "precision": sk.precision_score(truth, hard, **options),
        "recall": sk.recall_score(truth, hard, **options),
        "jaccard": sk.jaccard_score(truth, hard, **options),
        "auroc": sk.roc_auc_score(truth, soft, **options),
        "average_precision": sk.average_precision_score(truth, soft, **options),
    }


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("absent", [True, False])
@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_an_average_leaves_out_absent_classes(task, absent, weights, capsys):
    logits, noisy = torch.tensor(X).float(), X + np.random.default_rng(1).normal(size=X.shape)
    noisy[:, 1] -= 99 * absent
    if task == "multilabel":
        schema = Schema(task=task, input_shape=(3,), outputs=3, target_names=tuple("abc"))
        truth, hard, soft = noisy > 0, X > 0, logits.sigmoid().numpy()
        targets = truth.astype(np.float32)
    else:
        schema = Schema(task=task, input_shape=(3,), outputs=3, labels=tuple("abc"))
        targets = noisy.argmax(1)
        truth, hard, soft = np.eye(3)[targets], np.eye(3)[X.argmax(1)], logits.softmax(1).numpy()
    there = truth.any(0)
    expected = macro(truth[:, there], hard[:, there], soft[:, there], weights)
    if task == "multilabel":
        expected["accuracy"] = 1 - sk.hamming_loss(truth, hard, sample_weight=weights)
        expected["exact_match"] = sk.accuracy_score(truth, hard, sample_weight=weights)
    built = evaluator(TensorSplit(logits.numpy(), targets, weights), schema, metrics=[*expected])
    for _ in range(2):
        scores = built.score(torch.nn.Identity())
        assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert capsys.readouterr().err.count("cannot score: b.") == 6 * absent


@pytest.fixture
def mixed(table):
    return table(
        **dict(zip("abc", X.T, strict=True)),
        w=WEIGHTS,
        kind=np.array(["low", "mid", "high"])[TAGS.sum(1)],
        price=100 + 20 * X[:, 0] + X[:, 2],
        size=X[:, 1] * 3,
        urgent=TAGS[:, 0].astype(int),
        spam=np.where(TAGS[:, 1], "Yes", "no"),
    )


def load_for(path, target, context=None, **options):
    others = {"w", "kind", "price", "size", "urgent", "spam"} - {*target, options.get("weight")}
    return load(path, context, target=target, exclude=sorted(others), **options)


def baselines(data, kind="boosting"):
    evaluators = {"test": evaluator(data.splits["test"], data.schema)}
    config = SimpleNamespace(baseline=kind, model=MODEL)
    check_baseline(config, data)
    return score_baselines(config, data, evaluators), evaluators


@pytest.mark.parametrize("target", [["kind"], ["price", "size"], ["urgent", "spam"]])
def test_baselines_are_scikit_learns(mixed, target):
    data = load_for(mixed, target, weight="w", test=0.3)
    train, test = whole(data.splits["train"]), whole(data.splits["test"])
    scores, _ = baselines(data)
    models, key, metric = (
        (DummyClassifier, HistGradientBoostingClassifier),
        "accuracy",
        sk.accuracy_score,
    )
    if "price" in target:
        models, key, metric = (DummyRegressor, HistGradientBoostingRegressor), "r2", sk.r2_score
    for name, model in zip(["constant", "boosting"], models, strict=True):
        each = []
        for column in range(len(target)):
            y, truth = (
                rows.targets.view(rows.rows, -1)[:, column].numpy() for rows in (train, test)
            )
            fitted = model().fit(train.inputs.numpy(), y, sample_weight=train.weights.numpy())
            each.append(
                metric(truth, fitted.predict(test.inputs.numpy()), sample_weight=test.weights)
            )
        assert scores[name]["test"][key] == pytest.approx(np.mean(each), abs=1e-5)


def test_a_baseline_is_computed_once_and_a_loss_to_it_is_told(mixed, monkeypatch):
    data = load_for(mixed, ["kind"], stream=True)
    scores, evaluators = baselines(data, "constant")
    train, test = (whole(data.splits[name]).targets.numpy() for name in ("train", "test"))
    priors = np.tile(np.bincount(train) / len(train), (len(test), 1))
    constant = scores["constant"]["test"]
    assert constant["loss"] == pytest.approx(sk.log_loss(test, priors))
    monkeypatch.setattr(Evaluator, "score", None)
    assert baselines(data, "constant")[0] == scores
    assert baselines(data, "none")[0] == {}
    verdict = functools.partial(
        lost_to, baselines=scores, evaluators=evaluators, objective="validation/loss"
    )
    assert verdict({"test": {"loss": 0.1, "accuracy": 0.9}}) == []
    (sentence,) = verdict({"test": {"loss": 0.1, "accuracy": constant["accuracy"]}})
    assert sentence.startswith("the model is no better than a constant on test: accuracy")


@pytest.mark.parametrize(
    ("target", "options", "task"),
    [
        (["price", "size"], {}, "regression"),
        (["urgent", "spam"], {}, "multilabel"),
        (["urgent", "spam"], {"task": "regression"}, "regression"),
    ],
)
def test_several_targets_in_memory_streamed_and_on_a_resume(mixed, target, options, task):
    options = options | {"validation": 0, "test": 0}
    data = load_for(mixed, target, **options)
    assert (data.schema.task, data.schema.target_names) == (task, tuple(target))
    assert_same(load_for(mixed, target, stream=True, **options), data)
    assert_same(load_for(mixed, target, DataContext(data.schema), **options), data)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (["kind", "urgent"], {}, "column 'kind' holds .* must all be numbers"),
        (["price", "urgent"], {"task": "multilabel"}, "'price' holds .* is 1 or 0"),
        (["urgent"], {"task": "multilabel"}, "a target column of 1 and 0 for each label"),
        (["urgent", "spam"], {"task": "classification"}, "one label per row"),
        (["urgent", "spam"], {"class_weights": "balanced"}, "needs classes"),
    ],
)
def test_targets_that_fit_no_task(mixed, target, options, message):
    with pytest.raises(UserError, match=message):
        load_for(mixed, target, **options)


@pytest.mark.parametrize(
    ("target", "loss"),
    [
        (["urgent", "spam"], "CrossEntropyLoss"),
        (["price", "size"], "functional.cross_entropy"),
        (["price"], "BCEWithLogitsLoss"),
        (["kind"], "MSELoss"),
    ],
)
def test_a_loss_that_does_not_fit_is_refused(mixed, target, loss):
    data = load_for(mixed, target)
    batch = whole(data.splits["test"])
    criterion = build_loss(SimpleNamespace(loss=f"torch.nn.{loss}"), data.schema)
    with pytest.raises(UserError, match="does not fit"):
        criterion(torch.zeros(batch.rows, data.schema.outputs), batch.targets)


def test_a_multilabel_run_through_to_predict_and_the_exports(mixed, cli, project):
    import mlflow.pyfunc

    data = ["data=table", f"data.path={mixed}", "data.target=[urgent,spam]"]
    data += ["data.exclude=[w,kind,price,size]", "model=linear", "optimizer=lbfgs"]
    run = pipeline.train([*data, "trainer.max_epochs=3", "exporter=[]"])
    export_run(RunFolder(run.path), ["exporter=[onnx,mlflow]"])
    assert run.metrics["test"]["exact_match"] > 0.9
    ids = ["007", "NA", "", "3.10", str(10**20), "=1+1"] * 50
    rows = pd.DataFrame({"ID": ids, "a": X[:, 0], "b": X[:, 1], "c": X[:, 2]})
    rows.to_csv("new.csv", index=False)
    for name in ("out.csv", "out.parquet"):
        assert cli("predict", run.path, "new.csv", "-o", name, "--keep", "ID").code == 0
    answers = pd.read_parquet("out.parquet")
    assert answers.pop("ID").tolist() == ids
    written = pd.read_csv("out.csv", dtype=str, keep_default_na=False)["ID"].tolist()
    assert written == [cell.replace("=", "'=") for cell in ids]
    assert list(answers) == [
        f"{k}_{n}" for k in ("prediction", "probability") for n in ("urgent", "spam")
    ]
    assert (answers.to_numpy()[:, :2] == TAGS).mean() > 0.97
    served = mlflow.pyfunc.load_model(str(run.exports["final"]["mlflow"])).predict(
        rows[list("abc")]
    )
    pd.testing.assert_frame_equal(served, answers, atol=1e-4)
    assert cli("predict", run.path, "n*.csv", "-o", "out.jsonl").code == 0
    for source, output, refusal in [
        (".", "new.csv", "would be a part"),
        ("n*.csv", "next.csv", "would be a part"),
        ("n*.csv", "new.csv", "is the input"),
    ]:
        assert refusal in cli("predict", run.path, source, "-o", output).err
    refused = cli("predict", run.path, "new.csv", "-o", "out.csv", "--keep", "IDs")
    assert (refused.code, "Did you mean 'ID'" in refused.err) == (2, True)
