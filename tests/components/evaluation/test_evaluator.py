import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
from PIL import Image
from sklearn import metrics as sk

from pipeline import EvalSpec, UserError
from pipeline.components.data.splits import TensorSplit
from pipeline.components.evaluation.evaluator import (
    MAX_CLASSES,
    MAX_POINTS,
    ConfusionMatrix,
    Evaluator,
    Residuals,
    build_evaluators,
)
from pipeline.components.models.loss import build_loss
from pipeline.core.plugin.data import Data, Schema

ROWS = 203
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.uniform(0.1, 5, ROWS).astype(np.float32)
BOTH = pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])


def classes(count):
    """The inputs are the logits, so that the model can be the identity."""
    random = np.random.default_rng(count)
    targets = random.integers(count, size=ROWS)
    logits = (random.normal(size=(ROWS, count)) + np.eye(count)[targets]).astype(np.float32)
    labels = tuple("abcdefgh"[:count])
    schema = Schema(task="classification", input_shape=(count,), outputs=count, labels=labels)
    return schema, logits, targets


def values(count):
    random = np.random.default_rng(count)
    targets = random.normal(size=(ROWS, count)).astype(np.float32)
    outputs = targets + random.normal(size=targets.shape).astype(np.float32) / 2
    scaling = {"target_mean": (1e4, 90.0)[:count], "target_scale": (3.0, 10.0)[:count]}
    schema = Schema(task="regression", input_shape=(count,), outputs=count, **scaling)
    return schema, outputs, targets


def evaluator(problem, weights=None, spec=EvalSpec, **options):
    schema, inputs, targets = problem
    loss = build_loss(SimpleNamespace(loss=None), schema)
    split = TensorSplit(inputs, targets, weights)
    return Evaluator("validation", spec(split="validation", **options), split, schema, loss, 50)


def score(problem, weights=None, **options):
    return evaluator(problem, weights, **options).score(torch.nn.Identity())


def probabilities(logits):
    return torch.from_numpy(logits).double().softmax(-1).numpy()


@BOTH
def test_classification_defaults_match_scikit_learn(weights):
    _, logits, targets = problem = classes(4)
    assert score(problem, weights) == pytest.approx(
        {
            "rows": ROWS,
            "loss": sk.log_loss(targets, probabilities(logits), sample_weight=weights),
            "accuracy": sk.accuracy_score(targets, logits.argmax(1), sample_weight=weights),
        }
    )


@BOTH
@pytest.mark.parametrize("count", [1, 2])
def test_regression_is_reported_in_the_targets_units(weights, count):
    schema, outputs, targets = problem = values(count)
    pair = [v * np.array(schema.target_scale) + schema.target_mean for v in (targets, outputs)]
    others = {
        "rmse": sk.root_mean_squared_error,
        "mae": sk.mean_absolute_error,
        "r2": sk.r2_score,
        "mse": sk.mean_squared_error,
        "mape": sk.mean_absolute_percentage_error,
        "explained_variance": sk.explained_variance_score,
    }
    expected = {name: f(*pair, sample_weight=weights) for name, f in others.items()}
    loss = sk.mean_squared_error(targets, outputs, sample_weight=weights)
    assert list(score(problem, weights)) == ["rows", "loss", "rmse", "mae", "r2"]
    scores = score(problem, weights, metrics=list(others))
    assert scores == pytest.approx({"rows": ROWS, "loss": loss, **expected}, rel=1e-5)


def test_r2_of_a_constant_target_is_undefined():
    schema, outputs, targets = values(1)
    assert math.isnan(score((schema, outputs, np.full_like(targets, 0.3)), WEIGHTS)["r2"])


def test_bits_per_byte_counts_every_token():
    logits = RANDOM.normal(size=(60, 7, 256)).astype(np.float32)
    targets = RANDOM.integers(256, size=(60, 7))
    schema = Schema(task="next_token", input_shape=(7, 256), outputs=256)
    chosen = np.take_along_axis(probabilities(logits), targets[..., None], 2)
    problem = (schema, logits, targets)
    assert score(problem) == pytest.approx(
        {
            "rows": 60,
            "loss": -np.log(chosen).mean(),
            "bits_per_byte": -np.log2(chosen).mean(),
            "accuracy": (logits.argmax(2) == targets).mean(),
        }
    )
    scores = score(problem, metrics=["perplexity", {"name": "accuracy", "top_k": 50}])
    assert scores["perplexity"] == pytest.approx(np.exp(-np.log(chosen).mean()), rel=1e-5)
    assert scores["accuracy"] == pytest.approx(
        ((probabilities(logits) > chosen).sum(2) < 50).mean()
    )


@BOTH
def test_two_classes_score_the_second_as_scikit_learn_does(weights):
    _, logits, targets = problem = classes(2)
    hard, soft = (targets, logits.argmax(1)), (targets, probabilities(logits)[:, 1])
    macro = {"name": "f1", "average": "macro", "as": "macro"}
    eager = {"name": "recall", "threshold": 0.2}
    names = ["f1", "f1_score", "AUROC", "average_precision", "precision", "mcc", macro, eager]
    scores = score(problem, weights, metrics=names)
    del scores["rows"], scores["loss"]
    assert scores == pytest.approx(
        {
            "f1": sk.f1_score(*hard, sample_weight=weights),
            "f1_score": sk.f1_score(*hard, sample_weight=weights),
            "AUROC": sk.roc_auc_score(*soft, sample_weight=weights),
            "average_precision": sk.average_precision_score(*soft, sample_weight=weights),
            "precision": sk.precision_score(*hard, sample_weight=weights),
            "mcc": sk.matthews_corrcoef(*hard, sample_weight=weights),
            "macro": sk.f1_score(*hard, average="macro", sample_weight=weights),
            "recall": sk.recall_score(targets, soft[1] > 0.2, sample_weight=weights),
        },
        rel=1e-5,
    )


@pytest.mark.parametrize(
    ("problem", "entries"),
    [
        *(
            (
                classes(count),
                [
                    *["f1", "auroc", "average_precision", "precision", "recall", "mcc", "jaccard"],
                    {"name": "fbeta", "beta": 2.0},
                    {"name": "kappa", "weights": "quadratic"},
                    {"name": "f1", "average": "weighted", "as": "weighted"},
                    {"name": "recall", "average": "none", "as": "each"},
                    {"name": "auroc", "average": None, "as": "auc"},
                    {"_target_": "torchmetrics.Accuracy"},
                ],
            )
            for count in (2, 3)
        ),
        (values(1), ["mse", "mape", "r2_score", {"name": "tweedie_deviance_score", "power": 0.0}]),
    ],
)
def test_a_whole_weight_counts_as_that_many_copies(problem, entries):
    schema, inputs, targets = problem
    counts = np.random.default_rng(1).integers(1, 4, ROWS)
    copied = score((schema, inputs.repeat(counts, 0), targets.repeat(counts, 0)), metrics=entries)
    weighted = score(problem, counts.astype(np.float32), metrics=entries)
    assert weighted == pytest.approx(copied | {"rows": ROWS}, rel=1e-4)


def test_many_classes_average_as_macro_and_spread_by_label():
    _, logits, targets = problem = classes(3)
    scores = score(problem, metrics=["f1", {"name": "recall", "average": "none"}])
    assert scores["f1"] == pytest.approx(sk.f1_score(targets, logits.argmax(1), average="macro"))
    recalls = sk.recall_score(targets, logits.argmax(1), average=None)
    assert [scores[f"recall_{label}"] for label in "abc"] == pytest.approx(recalls)


@pytest.mark.parametrize("entry", ["specificity", {"name": "accuracy", "top_k": 2}])
def test_a_metric_is_never_silently_unweighted(entry):
    with pytest.raises(UserError, match="weighted: false"):
        evaluator(classes(3), WEIGHTS, metrics=[entry])
    fields = (entry if isinstance(entry, dict) else {"name": entry}) | {"weighted": False}
    unweighted = score(classes(3), WEIGHTS, metrics=[fields])
    assert unweighted[fields["name"]] == score(classes(3), metrics=[entry])[fields["name"]]


class Confidence(torchmetrics.MeanMetric):
    higher_is_better = True

    def update(self, predictions, targets, weights):
        super().update(predictions.amax(1), weights)


class WithConfidence(EvalSpec):
    def build_metrics(self, context):
        return {"confidence": Confidence()}


@BOTH
def test_a_plugins_metric_gets_probabilities_and_weights(weights):
    problem = classes(3)
    built = evaluator(problem, weights, spec=WithConfidence)
    expected = np.average(probabilities(problem[1]).max(1), weights=weights)
    for _ in range(2):
        assert built.score(torch.nn.Identity())["confidence"] == pytest.approx(expected)
    assert built.direction("confidence") == "max"


def test_metrics_do_not_sync_across_ranks(monkeypatch):
    built = evaluator(classes(3), metrics=["f1"])
    alone = built.score(torch.nn.Identity())
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert built.score(torch.nn.Identity()) == alone


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("acuracy", "Did you mean 'accuracy'"),
        ("aurock", "Did you mean 'auroc'"),
        ("rmse", "not a metric for classification"),
        ("mean_squared_error", "not a metric for classification"),
        ("roc", "a curve, a matrix"),
        ("confusion_matrix", "a curve, a matrix"),
        ("binary_f1_score", "for two classes"),
        ("torchmetrics.MeanSquaredError", "does not fit classification"),
        ("sklearn.metrics.f1_score", "subclass of torchmetrics.Metric"),
        ({"name": "f1", "averag": "macro"}, "Did you mean 'average'"),
        ({"name": "f1", "average": "mean"}, "average"),
        ({"name": "accuracy", "top_k": 9}, "top_k"),
    ],
)
def test_a_wrong_metric_is_refused_before_training(entry, message):
    with pytest.raises(UserError, match=message):
        evaluator(classes(3), metrics=[entry])


def test_a_figure_that_needs_a_caveat_warns_once(capsys, recwarn):
    schema, logits, targets = classes(2)
    built = evaluator((schema, logits, targets * 0), metrics=["auroc"])
    built.score(torch.nn.Identity())
    built.score(torch.nn.Identity())
    assert capsys.readouterr().err.count("auroc: No positive samples") == 1
    assert not recwarn


def test_direction_follows_from_the_metric():
    built = evaluator(values(1), metrics=["rmse", "r2", "mape", "pearson"])
    directions = [built.direction(name) for name in ("loss", "rmse", "r2", "mape", "pearson")]
    assert directions == ["min", "min", "max", "min", "max"]
    with pytest.raises(UserError, match="Did you mean 'rmse'"):
        built.direction("rms")


@pytest.mark.parametrize("count", [2, 3])
def test_directions_that_torchmetrics_leaves_open_are_known(count):
    built = evaluator(classes(count), metrics=["specificity", "negative_predictive_value", "eer"])
    assert list(built.directions.values())[:4] == ["min", "max", "max", "min"]


def test_a_figure_at_a_fixed_recall_is_reported_without_its_threshold():
    _, logits, targets = problem = classes(2)
    entry = {"name": "precision_at_fixed_recall", "min_recall": 0.8, "as": "found"}
    precision, recall, _ = sk.precision_recall_curve(targets, probabilities(logits)[:, 1])
    assert score(problem, metrics=[entry])["found"] == pytest.approx(precision[recall >= 0.8].max())
    assert evaluator(problem, metrics=[entry]).direction("found") == "max"


def test_sampling_keeps_rows_0_n_2n():
    schema, logits, targets = classes(3)
    sampled = score((schema, logits, targets), WEIGHTS, sample_1_of_n=4)
    assert sampled == pytest.approx(score((schema, logits[::4], targets[::4]), WEIGHTS[::4].copy()))
    assert sampled["rows"] == 51


def test_scoring_leaves_modes_buffers_and_random_state_alone():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout(), torch.nn.Dropout())
    model[2].eval()
    state = torch.get_rng_state()
    built = evaluator(classes(3), metrics=["f1"])
    assert built.score(model) == pytest.approx(built.score(torch.nn.Identity()), rel=1e-4)
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert model[0].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), state)


@BOTH
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_diverged_model_scores_nan(weights, bad, tmp_path):
    for problem, names in [(classes(3), ["accuracy", "auroc"]), (values(1), ["r2", "mse"])]:
        built = evaluator(problem, weights, metrics=names)
        plot = tmp_path / "plot.png"
        scores = built.score(torch.nn.Identity(), forward=lambda x: x * bad, plot=plot)
        assert scores.pop("rows") == ROWS
        assert list(scores) == ["loss", *names]
        assert all(map(math.isnan, scores.values()))
        assert not plot.exists()


def evaluators(objective, splits, **specs):
    schema, logits, targets = classes(2)
    config = SimpleNamespace(objective=objective, eval=specs, data=SimpleNamespace(batch_size=64))
    data = Data(schema, dict.fromkeys(splits, TensorSplit(logits, targets)), "", None)
    return build_evaluators(config, data, build_loss(SimpleNamespace(loss=None), schema))


def test_every_spec_reports_the_objectives_metric():
    specs = {name: EvalSpec(split=name) for name in ("validation", "test")}
    for built in evaluators("validation/auroc", specs, **specs).values():
        assert list(built.score(torch.nn.Identity())) == ["rows", "loss", "accuracy", "auroc"]
    with pytest.raises(UserError, match=r"objective: there is no metric 'los'.*'loss'"):
        evaluators("validation/los", specs, **specs)


def test_an_empty_split_is_left_out_unless_it_is_needed():
    specs = {name: EvalSpec(split=name) for name in ("validation", "test")}
    assert list(evaluators("validation/loss", ["validation"], **specs)) == ["validation"]
    assert list(evaluators("train/loss", [], **specs)) == []
    with pytest.raises(UserError, match="no validation rows"):
        evaluators("validation/loss", ["test"], **specs)
    with pytest.raises(UserError, match=r"eval\.often: the data has no validation rows"):
        evaluators("train/loss", [], often=specs["validation"])


@pytest.mark.parametrize("problem", [classes(2), values(1), values(2)])
def test_a_plot_is_written_and_changes_no_score(problem, tmp_path):
    path = tmp_path / "plots" / "validation.png"
    assert evaluator(problem).score(torch.nn.Identity(), plot=path) == score(problem)
    assert len(Image.open(path).getcolors(2**16)) > 20


def test_the_confusion_matrix_counts_each_row_and_folds_rare_classes():
    schema, logits, targets = classes(5)
    matrix = ConfusionMatrix(schema)
    matrix.update(torch.from_numpy(logits), torch.from_numpy(targets), None)
    assert np.array_equal(matrix.table()[1], sk.confusion_matrix(targets, logits.argmax(1)))

    matrix = ConfusionMatrix(Schema(task="classification", input_shape=(1,), outputs=5000))
    matrix.update(torch.eye(5000)[:300], torch.arange(300), None)
    names, cells = matrix.table()
    assert (len(names), names[-1], cells.trace()) == (MAX_CLASSES, "(4,981 others)", 300)


def test_residuals_keep_evenly_spaced_rows_within_a_bound():
    residuals = Residuals(values(1)[0])
    for batch in torch.arange(20_000.0).split(777):
        residuals.update(batch, batch + 1, None)
    predicted, errors = residuals.points.reshape(-1, 2).T
    assert len(predicted) <= MAX_POINTS
    assert np.array_equal(predicted, np.arange(0, 20_000, 8))
    assert set(errors) == {1}
