"""Leaks, outliers, and rows that are unlike those of training."""

import numpy as np
import pyarrow as pa
import pytest
from tables import load, people, whole, write

from pipeline.components.data.table import cells, onnx_front
from pipeline.components.data.table.encode import encode, onnx_feeds
from pipeline.components.data.table.form import TableForm
from pipeline.components.data.table.specs import TableData
from pipeline.components.export.standalone import OnnxModel
from pipeline.core.plugin.data import DataContext

ROWS = 400


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("name", "spell"), [("customer", str), ("ref_id", str), ("ref", "C{:03}".format)]
)
def test_an_id_that_repeats_across_splits(table, random, name, spell):
    who = np.arange(ROWS) // 8
    path = table(
        **{name: map(spell, who)}, x=random.random(ROWS), label=random.integers(2, size=50)[who]
    )
    (warning,) = load(path).warnings
    assert warning.endswith(f"set data.group={name}.")
    assert load(path, group=name).warnings == []
    assert (
        "100% of the held-out rows"
        in load(path, group=name, validation=0, test=str(path)).warnings[0]
    )


@pytest.mark.parametrize("leak", ["category", "threshold", "gap", "amount", "one of several"])
def test_a_column_that_gives_the_target(table, random, leak):
    stream = leak in ("gap", "amount")
    amount = random.normal(size=ROWS)
    cells = {
        "category": np.where(amount > 0, "closed", "open"),
        "gap": [random.random() if value > 0 else None for value in amount],
    }.get(leak, 3 * amount + 1)
    label = amount if leak == "amount" else amount > 0
    path = table(hint=cells, x=random.random(ROWS), other=random.random(ROWS) > 0.5, label=label)
    target = ["other", "label"] if leak == "one of several" else "label"
    (warning,) = load(path, target=target, stream=stream).warnings
    assert "'hint' alone nearly gives the target" in warning
    assert load(path, target=target, exclude=["hint"]).warnings == []


def test_copied_rows_but_not_rows_that_agree_by_chance(tmp_path, table, random):
    rows = [row | {"label": n % 2} for n, row in enumerate(people(ROWS))]
    assert load(write(tmp_path / "a.csv", rows)).warnings == []
    copied = write(tmp_path / "b.csv", rows + rows[:150])
    assert load(copied).warnings == []
    (warning,) = load(copied, DataContext(split_version=1)).warnings  # As a stored run splits it.
    assert "held-out rows repeat a training row" in warning
    test = write(tmp_path / "test.csv", rows[:30])
    (warning,) = load(tmp_path / "a.csv", validation=0, test=str(test)).warnings
    assert "30 of 30 held-out rows" in warning
    answers = {name: random.geometric(0.6, 5000) for name in "abcdef"}
    assert load(table(**answers, label=random.integers(2, size=5000))).warnings == []


@pytest.mark.parametrize("seed", range(10))
def test_a_useful_column_is_no_leak_and_a_long_tail_has_no_outlier(table, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=ROWS)
    gain = random.lognormal(5, 1.5, ROWS) * (random.random(ROWS) < 0.1)
    assert load(table(x=x, gain=gain, label=x + random.normal(size=ROWS) / 2 > 0)).warnings == []


def assert_exports_agree(schema, rows):
    model = OnnxModel(onnx_front.build(schema, 20).SerializeToString())
    served = cells.read(rows.to_pandas(), TableForm(schema).serving().settings)
    for feeds in (onnx_feeds(schema, rows), served):
        np.testing.assert_allclose(*model(feeds).values(), encode(schema, rows), atol=1e-5)


@pytest.mark.parametrize("outlier", [1e12, -999_999, 1e155])
def test_an_outlier_is_named_and_leaves_its_column_as_it_was(table, random, outlier):
    x = random.normal(size=ROWS).round(2)
    path = table(x=[*x[:7], outlier, *x[7:]], label=np.arange(ROWS + 1) % 2)
    data = load(path, validation=0, test=0)
    (warning,) = data.warnings
    assert f"data row 8: column 'x' holds {outlier}" in warning
    expected = (np.insert(x, 7, x.max() if outlier > 0 else x.min()) - x.mean()) / x.std()
    np.testing.assert_allclose(whole(data.splits["train"]).inputs[:, 0], expected, atol=1e-5)
    assert_exports_agree(data.schema, pa.table({"x": [outlier, -outlier, 0.5, 20, np.inf]}))
    assert load(path, missing=[str(outlier)]).warnings == []


def test_an_outlier_among_the_held_out_rows_or_the_targets(table, random):
    x, y = random.normal(size=(2, ROWS))
    path = table(n=range(ROWS), x=[*x[:-1], 1e12], label=[1e155, *y[1:]])
    data = load(path, time="n")
    assert "data row 1: column 'label' holds 1e+155" in data.warnings[0]
    assert f"data row {ROWS}: column 'x'" in data.warnings[1]
    assert whole(data.splits["test"]).inputs.abs().max() < 5
    clipped = np.append(y[1:320].max(), y[1:320])
    expected = (clipped - clipped.mean()) / clipped.std()
    for loaded in (data, load(path, DataContext(data.schema), time="n")):
        np.testing.assert_allclose(whole(loaded.splits["train"]).targets[:, 0], expected, atol=1e-5)
    data = load(table(n=range(ROWS), x=x, label=[*y[1:], 1e155]), time="n")
    assert f"data row {ROWS}: column 'label'" in data.warnings[0]
    assert 1e20 < whole(data.splits["test"]).targets.square().mean() < np.inf


@pytest.mark.parametrize(
    ("first", "step"), [(1_735_689_600_000, 250), (1_735_689_600, 1), (1e60, 1e58)]
)
@pytest.mark.parametrize("numeric", ["standard", "quantile"])
def test_large_close_values_keep_their_differences(table, first, step, numeric):
    x = first + step * np.arange(100.0)
    schema = load(table(x=x, y=np.arange(100) / 7, label=[0, 1] * 50), numeric=numeric).schema
    rows = pa.table({"x": x[10:90], "y": x[10:90] * 0})
    assert (np.diff(encode(schema, rows)[:, 0]) > 0).all()
    assert [feed.dtype for feed in onnx_feeds(schema, rows).values()] == ["float64", "float32"]
    assert_exports_agree(schema, rows)


def test_unusual_cells_are_counted_by_column(tmp_path):
    train = write(tmp_path / "t.csv", people())
    schema, rows = load(train).schema, people(20)
    changes = [{"city": "Paris"}] * 3 + [{"age": None}] * 2 + [{"age": 200}, {"age": 10**9}]
    rows[: len(changes)] = [row | change for row, change in zip(rows, changes, strict=False)]
    path, form = write(tmp_path / "new.csv", rows), TableForm(schema)
    for chunk in form.read(path, 4):
        form.encode(chunk.rows)
    assert [line.partition(" training")[0] for line in form.notes()] == [
        "column 'city': 3 rows with a category that",
        "column 'age': 2 rows with a gap, where",
        "column 'age': 1 row with a value far outside the",
        "column 'age': 1 row with a value so far outside the",
    ]
    assert (
        TableData(path=str(train), target="label").load_split(str(path), schema).warnings
        == form.notes()
    )
