import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.utils.class_weight import compute_sample_weight

from pipeline import DataContext, UserError
from pipeline.components.data.arrays import sources
from pipeline.components.data.arrays.specs import Arrays, Digits
from pipeline.components.data.partition import partition
from pipeline.components.data.splits import TensorSplit
from pipeline.core.plugin.data import Plan

X = np.random.default_rng(0).normal(5, 3, size=(60, 4))
LABELS = np.arange(60) % 3


def load(tmp_path, options=None, **arrays):
    np.savez(tmp_path / "rows.npz", **arrays)
    return Arrays(path=str(tmp_path / "rows.npz"), **options or {}).load(DataContext())


@pytest.mark.parametrize("seed", range(25))
def test_a_partition_is_whole_and_stratified(seed):
    random = np.random.default_rng(seed)
    classes = random.choice(4, size=random.integers(20, 400), p=[0.7, 0.2, 0.08, 0.02])
    spec = Digits(split_seed=seed, validation=random.uniform(0, 0.3), test=random.uniform(0, 0.3))
    splits = partition(len(classes), spec, classes)
    assert sorted(np.concatenate(list(splits.values()))) == list(range(len(classes)))
    assert set(classes[splits["train"]]) == set(classes)
    for rows in splits.values():
        expected = np.bincount(classes, minlength=4) * len(rows) / len(classes)
        assert np.abs(np.bincount(classes[rows], minlength=4) - expected).max() <= 2.5


@pytest.mark.parametrize("seed", range(25))
def test_ranks_share_each_batch_and_any_position_can_start(seed):
    rows, size, ranks = np.random.default_rng(seed).integers(1, [60, 12, 5]).tolist()
    split = TensorSplit(np.arange(rows), np.arange(rows))

    def batches(**plan):
        return list(split.batches(Plan(size, shuffle=True, seed=seed, epoch=2, **plan)))

    whole = [batch.inputs.tolist() for batch in batches()]
    assert sorted(row for batch in whole for row in batch) == list(range(rows))
    assert [batch.inputs.tolist() for batch in batches(start=2)] == whole[2:]
    shared = zip(*(batches(rank=rank, world_size=ranks) for rank in range(ranks)), strict=True)
    for expected, parts in zip(whole, shared, strict=True):
        assert sorted(torch.cat([p.inputs for p in parts if p.share]).tolist()) == sorted(expected)
        assert sum(part.share for part in parts) == pytest.approx(1)


@pytest.mark.parametrize(
    ("targets", "asked", "task"),
    [
        (LABELS, None, "classification"),
        (LABELS.astype(float), None, "classification"),
        (np.array(["a", "b", "c"])[LABELS], None, "classification"),
        (LABELS > 0, None, "classification"),
        (LABELS, "regression", "regression"),
        (X[:, 0], None, "regression"),
        (X[:, :2], None, "regression"),
        (np.arange(60), None, "regression"),
    ],
)
def test_the_task(tmp_path, targets, asked, task):
    assert load(tmp_path, {"task": asked}, x=X, y=targets).schema.task == task


def test_scaling_is_fitted_on_the_training_rows_alone(tmp_path):
    data = load(tmp_path, {"validation": 0}, X_train=X, y_train=LABELS, X_test=X + 9, y_test=LABELS)
    np.testing.assert_allclose(data.schema.input_mean, X.mean(0))
    np.testing.assert_allclose(
        data.splits["test"].inputs, (X + 9 - X.mean(0)) / X.std(0), atol=1e-5
    )


def test_class_weights_count_in_training_alone(tmp_path):
    options = {"class_weights": "balanced", "validation": 0, "test": 0}
    train = load(tmp_path, options, x=X, y=np.arange(60) < 15).splits["train"]
    batch = next(train.batches(Plan(60, training=True)))
    np.testing.assert_allclose(batch.weights, compute_sample_weight("balanced", batch.targets))
    assert next(train.batches(Plan(60))).weights is None


def test_rows_without_a_target_or_a_weight_are_skipped_with_a_count(tmp_path):
    y, w = X[:, 0].copy(), np.ones(60)
    y[0], w[1:4] = np.nan, [0, -1, np.inf]
    data = load(tmp_path, {"weight": "w"}, x=X, y=y, w=w)
    assert sum(split.rows for split in data.splits.values()) == 56
    assert "Skipped 4 rows" in data.notes[0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "no array 'y'"),
        ({"x": X, "y": LABELS[1:]}, "60 rows, but y has 59"),
        ({"x": X * np.nan, "y": LABELS}, "NaN"),
        ({"x": X, "y": LABELS * 0}, "at least two classes"),
        ({"x": X, "y": np.array([{}] * 60)}, "Cannot read"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, **arrays)


@pytest.mark.parametrize("file", [sources.DIGITS_FILE, "moved.csv"])
def test_the_digits_are_those_that_scikit_learn_loads(monkeypatch, file):
    monkeypatch.setattr(sources, "DIGITS_FILE", file)
    (images, labels), expected = sources.read_digits(), load_digits()
    np.testing.assert_array_equal(images, expected.images, strict=True)
    np.testing.assert_array_equal(labels, expected.target, strict=True)
