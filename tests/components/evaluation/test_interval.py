"""The paired interval agrees with SciPy's bootstrap of scikit-learn's metrics."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

from pipeline.components.data.splits import TensorSplit
from pipeline.components.evaluation import interval
from pipeline.components.evaluation.evaluator import Evaluator
from pipeline.components.models.loss import MeanLoss
from pipeline.components.tasks import task_of
from pipeline.core.plugin.data import Schema
from pipeline.core.plugin.evaluation import EvalSpec

ROWS, RESAMPLES = 120, 30
CASES = {
    "auroc": lambda y, out, w: metrics.roc_auc_score(y, out[:, 1] - out[:, 0], sample_weight=w),
    "f1": lambda y, out, w: metrics.f1_score(y, out.argmax(1), sample_weight=w),
    "r2": lambda y, out, w: metrics.r2_score(y, out, sample_weight=w),
    "loss": lambda y, out, w: metrics.mean_squared_error(y, out, sample_weight=w),
}


def scorer(metric, schema, targets, weights):
    task = task_of(schema)
    split = TensorSplit(np.zeros((len(targets), 1), np.float32), targets, weights)
    loss = MeanLoss(task.default_loss(), task)
    evaluator = Evaluator("test", EvalSpec(metrics=[metric]), split, schema, loss, 1)
    return interval.Scorer(evaluator, metric)


@pytest.mark.parametrize(
    ("metric", "weighted"), [("auroc", False), ("f1", False), ("r2", True), ("loss", True)]
)
def test_it_is_the_percentile_bootstrap_of_the_difference(metric, weighted, monkeypatch):
    monkeypatch.setattr(interval, "RESAMPLES", RESAMPLES)
    random = np.random.default_rng(1)
    if metric in ("auroc", "f1"):
        schema = Schema(task="classification", input_shape=(1,), outputs=2)
        targets = random.integers(2, size=ROWS)
        exact = np.eye(2)[targets]
    else:
        schema = Schema(task="regression", input_shape=(1,), outputs=1)
        targets = exact = random.normal(size=(ROWS, 1)).astype(np.float32)
    outputs = [(exact + random.normal(0, s, exact.shape)).astype(np.float32) for s in (0.6, 0.9)]
    weights = random.uniform(0.5, 3, ROWS).astype(np.float32) if weighted else None

    def difference(rows):
        drawn = None if weights is None else weights[rows]
        first, second = (CASES[metric](targets[rows], out[rows], drawn) for out in outputs)
        return first - second

    # From the same seed, SciPy draws the same rows.
    options = {"method": "percentile", "vectorized": False, "n_resamples": RESAMPLES}
    expected = stats.bootstrap(
        (np.arange(ROWS),), difference, random_state=np.random.default_rng(0), **options
    ).confidence_interval
    score, actual = scorer(metric, schema, targets, weights), torch.from_numpy(targets)
    kept = [score.kept(torch.from_numpy(out), actual) for out in outputs]
    found = interval.paired_interval(
        score, *kept, actual, None if weights is None else torch.from_numpy(weights)
    )
    assert found.first - found.second == pytest.approx(difference(np.arange(ROWS)), abs=1e-5)
    assert (found.low, found.high) == pytest.approx(tuple(expected), abs=1e-5)


def test_the_rows_of_a_group_count_as_one(monkeypatch):
    monkeypatch.setattr(interval, "RESAMPLES", RESAMPLES)
    values = torch.randn(40, generator=torch.Generator().manual_seed(0))

    def mean(kept, targets, weights):
        return float(kept.mean())

    alone = interval.paired_interval(mean, values, 0 * values, values)
    copies, groups = values.repeat(9), np.tile(np.arange(40), 9)
    grouped = interval.paired_interval(mean, copies, 0 * copies, copies, None, groups)
    assert grouped == pytest.approx(alone, abs=1e-6)
