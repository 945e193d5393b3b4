"""Groups, times and folds."""

import datetime as dt
import itertools

import numpy as np
import pytest
from sklearn.model_selection import TimeSeriesSplit
from tables import assert_same, load, whole

from pipeline.components.data.partition import partition
from pipeline.components.data.table import formats
from pipeline.components.data.table.specs import TableData
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import DataContext


def spec(**options):
    return TableData(path="", target="label", **options)


def problem(seed):
    random = np.random.default_rng(seed)
    rows = int(random.integers(300, 600))
    classes = random.choice(3, rows, p=[0.7, 0.2, 0.1])
    return rows, classes, random.integers(0, 80, rows), random.integers(0, 100, rows) / 2


def assert_apart(splits, values):
    for first, second in itertools.combinations(splits.values(), 2):
        assert not set(values[first]) & set(values[second])


@pytest.mark.parametrize("seed", range(10))
def test_a_group_stays_in_one_split_of_about_the_asked_size(seed):
    rows, classes, groups, _ = problem(seed)
    splits = partition(rows, spec(split_seed=seed, test=0.2), classes, groups)
    assert_apart(splits, groups)
    assert sorted(np.concatenate(list(splits.values()))) == list(range(rows))
    sizes = [len(part) / rows for part in splits.values()]
    assert sizes == pytest.approx([0.7, 0.1, 0.2], abs=0.02)


def test_a_giant_group_trains():
    groups = np.concatenate([np.zeros(600), 1 + np.arange(400) // 10])
    for seed in range(20):
        assert 0 in groups[partition(1000, spec(split_seed=seed), None, groups)["train"]]


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_folds_share_out_all_but_the_test_rows_and_each_class(seed, grouped):
    rows, classes, groups, _ = problem(seed)
    groups = groups if grouped else None
    classes = classes[groups] if grouped else classes
    test = partition(rows, spec(), classes, groups)["test"]
    folds = [partition(rows, spec(folds=4, fold=fold), classes, groups) for fold in range(4)]
    for splits in folds:
        assert splits["test"].tolist() == test.tolist()
        assert sorted(np.concatenate(list(splits.values()))) == list(range(rows))
        assert_apart(splits, groups if grouped else np.arange(rows))
    held = [splits["validation"] for splits in folds]
    assert sorted(np.concatenate([test, *held])) == list(range(rows))
    counts = np.array([np.bincount(classes[part], minlength=3) for part in held])
    assert np.ptp(counts, axis=0).max() <= (np.bincount(groups).max() if grouped else 1)


@pytest.mark.parametrize("options", [{}, {"folds": 3, "fold": 0}, {"folds": 3, "fold": 2}])
@pytest.mark.parametrize("seed", range(3))
def test_each_split_is_later_than_the_one_before(seed, options):
    rows, classes, _, times = problem(seed)
    train, validation, test = (
        times[part] for part in partition(rows, spec(**options), classes, times=times).values()
    )
    assert train.max() < validation.min()
    assert validation.max() < test.min()
    assert len(test) / rows == pytest.approx(0.1, abs=0.02)


def test_folds_in_time_are_scikit_learns():
    for fold, expected in enumerate(TimeSeriesSplit(4).split(np.arange(100))):
        splits = partition(100, spec(folds=4, fold=fold, test=0), times=np.arange(100.0))
        assert [part.tolist() for part in splits.values()] == [part.tolist() for part in expected]


@pytest.fixture
def visits(table):
    row = np.arange(1500)
    return table(
        customer=[f"C{n % 50:03}" for n in row],
        day=[dt.date(2024, 1, 1) + dt.timedelta(int(n * 7 % 100)) for n in row],
        x=row + 0.5,
        label=row % 2,
    )


def row_numbers(data):
    columns = data.schema.preprocessing["columns"]
    x = columns[-1]
    return {
        name: (whole(split).inputs[:, -1] * x["scale"] + x["mean"]).long().numpy()
        for name, split in data.splits.items()
    }


@pytest.mark.parametrize(
    "options",
    [{"group": "Customer"}, {"time": "day"}, {"group": "customer", "folds": 3, "fold": 1}],
)
def test_a_table_splits_alike_in_memory_streamed_and_on_a_resume(visits, options, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_CELLS", 1)
    data = load(visits, **options)
    rows = row_numbers(data)
    names = [column["name"] for column in data.schema.preprocessing["columns"]]
    if "group" in options:
        assert names == ["day", "x"]
        assert_apart(rows, np.arange(1500) % 50)
    else:
        assert (rows["test"] * 7 % 100).min() == 90
        assert "Split by day: validation from 2024-03-21, test from 2024-03-31." in data.notes
    mean = data.schema.preprocessing["columns"][-1]["mean"]
    assert mean == pytest.approx(rows["train"].mean() + 0.5)
    assert_same(load(visits, stream=True, **options), data)
    assert_same(load(visits, DataContext(data.schema), **options), data)


def test_groups_that_overlap_in_time_are_pointed_out(visits):
    data = load(visits, group="customer", time="day")
    assert_apart(row_numbers(data), np.arange(1500) % 50)
    assert "groups overlap in time" in data.warnings[0]


def test_rows_with_no_time_are_skipped_and_those_with_no_group_stand_alone(table):
    path = table(key=[None] * 20 + [*range(20)], x=np.arange(40) % 7, label=[0, 1] * 20)
    assert "Skipped 20 rows of t.csv with no time." in load(path, time="key").notes
    assert "Groups by key: 32 train, 4 validation, 4 test." in load(path, group="key").notes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 3}, r"Add -m.*data\.fold=0 to 2"),
        ({"group": "custmer"}, r"data\.group.*Did you mean 'customer'"),
        ({"time": "label"}, "is the target"),
        ({"time": "customer"}, "neither dates nor numbers, but cells such as 'C000'"),
        ({"group": "customer", "folds": 46, "fold": 0}, "need 46 groups.*there are 45"),
        ({"group": "label", "target": "x"}, "None of the 2 groups is left"),
    ],
)
def test_splits_that_cannot_be_made(visits, options, message):
    with pytest.raises(UserError, match=message):
        load(visits, **options)


@pytest.mark.parametrize(
    "options", [{"fold": 0}, {"folds": 3, "fold": 3}, {"folds": 3, "validation": "v.csv"}]
)
def test_fold_keys_that_contradict(options):
    with pytest.raises(UserError, match=r"data\.fold"):
        spec(**options).check(None)
