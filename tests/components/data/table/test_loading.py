"""What is decided for each column, the splits, the targets and the weights."""

import shlex

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from scipy import stats
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from tables import assert_same, load, people, whole, write

import pipeline
from pipeline.components.data.table.encode import encode
from pipeline.components.data.table.specs import TableData
from pipeline.core.config.compose import Composer, resolve
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import DataContext


def kinds(data):
    return {column["name"]: column["kind"] for column in data.schema.preprocessing["columns"]}


def printed(data):
    return " ".join(" ".join(data.notes).split())


def test_scaling_and_one_hot_match_scikit_learn_fitted_on_the_training_rows(table):
    random = np.random.default_rng(0)
    x, color = random.exponential(9, (200, 1)), random.choice(["red", "blue", "tan"], (200, 1))
    data = load(table(x=x[:, 0], color=color[:, 0], label=np.arange(200)))
    (mean,), (scale,) = data.schema.target_mean, data.schema.target_scale
    batches = {name: whole(split) for name, split in data.splits.items()}
    rows = {n: (b.targets[:, 0] * scale + mean).round().int().numpy() for n, b in batches.items()}
    assert sorted(np.concatenate(list(rows.values()))) == list(range(200))
    assert (mean, scale) == pytest.approx((rows["train"].mean(), rows["train"].std()))
    scaler = StandardScaler().fit(x[rows["train"]])
    expected = np.hstack([scaler.transform(x), OneHotEncoder().fit_transform(color).toarray()])
    for name, batch in batches.items():
        np.testing.assert_allclose(batch.inputs, expected[rows[name]], atol=1e-5)


def test_quantile_scaling_gives_the_normal_score_of_the_rank(table):
    x = np.random.default_rng(0).lognormal(size=2000)
    data = load(table(x=x, label=[0, 1] * 1000), numeric="quantile", validation=0, test=0)
    expected = stats.norm.ppf((stats.rankdata(x) - 0.5) / len(x))
    middle = np.abs(expected) < 2
    got = whole(data.splits["train"]).inputs[:, 0]
    np.testing.assert_allclose(got[middle], expected[middle], atol=0.06)


def test_gaps_and_unseen_categories(table):
    path = table(x=[1, 3, None] * 10, color=["a", "b", None] * 10, label=[0, 1] * 15)
    schema = load(path, validation=0, test=0).schema
    inputs = encode(schema, pa.table({"color": ["b", None, "new"], "x": [3, None, 2]}))
    assert inputs.tolist() == [[1, 0, 0, 0, 1], [0, 1, 1, 0, 0], [0, 0, 0, 0, 0]]


def test_thousands_of_categories_are_one_input_and_rare_ones_share_the_unseen_code(table):
    shops = [f"s{row % 2000}" for row in range(8000)] + ["rare"]
    schema = load(table(shop=shops, label=np.arange(8001) % 2), validation=0, test=0).schema
    assert (schema.input_shape, schema.categories) == ((1,), (2001,))
    codes = encode(schema, pa.table({"shop": ["s0", "rare", "new"]}))
    assert codes.tolist() == [[1], [0], [0]]


def test_useless_columns_are_ignored_with_a_reason_and_can_be_kept(table):
    random = np.random.default_rng(0)
    path = table(
        **{"": range(60), "Unnamed: 0": range(60), "line": range(1, 61), "same": [7] * 60},
        customer_id=[*random.permutation(5000)[:58], 9001, 9001],
        name=[f"person {row}" for row in range(60)],
        blank=[None] * 60,
        price=random.permutation(5000)[:60],
        secret=random.random(60),
        label=[0, 1] * 30,
    )
    data = load(path, exclude=["secret"])
    assert kinds(data) == {"price": "number"}
    for entry in (
        *("column 1 (no name)", "Unnamed: 0 (an index)", "line (a row number or ID)"),
        *("same (constant)", "customer_id (a row number or ID)", "name (an ID or free text)"),
        *("blank (empty)", "secret (excluded)", "number price", "label (classes 0, 1)"),
    ):
        assert entry in printed(data)
    chosen = {"line": "number", "category": ["name"], "price": "ignore"}
    expected = {"line": "number", "name": "category", "secret": "number"}
    assert kinds(load(path, columns=chosen)) == expected


@pytest.mark.parametrize(("name", "first"), [("customer_id", 1000), ("line", 0)])
def test_an_id_with_a_gap_is_ignored(table, name, first):
    ids = [None if n in (0, 50) else first + n for n in range(100)]
    path = table(**{name: ids}, x=np.arange(100) % 7, label=[0, 1] * 50)
    assert list(kinds(load(path, validation=0, test=0))) == ["x"]


@pytest.mark.parametrize(
    ("unlabelled", "options"),
    [(30, {}), (0, {"test": 0.6}), (0, {"skip_rows": 31, "names": ["n", "year", "label"]})],
)
def test_a_row_counter_is_ignored_whichever_of_its_rows_train(table, unlabelled, options):
    labels = [None if n < unlabelled else n % 2 for n in range(100)]
    path = table(n=range(100), year=range(1921, 2021), label=labels)
    assert list(kinds(load(path, **options))) == ["year"]
    stored_sweep = DataContext(split_version=1)
    assert list(kinds(load(path, stored_sweep, **options))) == ["n", "year"]


def sales(seed=0):
    """Returns rows and their total, which has a mean, and a sum that was made before rounding."""
    units, rate, amount = np.random.default_rng(seed).uniform(1, 99, (3, 40))
    rows = [
        {"shop": "abc"[n % 3], "units": int(units[n]), "rate": rate[n], "label": round(amount[n])}
        for n in range(40)
    ]
    total = {"shop": "Yhteensä", "units": "", "rate": rate.mean(), "label": round(amount.sum())}
    return rows, total


@pytest.mark.parametrize("stream", [False, True])
def test_a_closing_row_of_totals_is_left_out(tmp_path, stream):
    rows, total = sales()
    clean = load(write(tmp_path / "clean.csv", rows), stream=stream)
    path = write(tmp_path / "t.csv", [*rows, total, dict.fromkeys(total, "")])
    data = load(path, stream=stream)
    assert "Skipped data row 41 of t.csv, which holds the totals of the rows above." in data.notes
    assert_same(data, clean)
    assert_same(load(path, DataContext(data.schema), stream=stream), clean)
    stored = load(path, DataContext(split_version=1), stream=stream)
    assert sum(split.rows for split in stored.splits.values()) == 41


@pytest.mark.parametrize("kinds", [["averages"], ["totals", "averages"], ["count"]])
def test_other_closing_summaries_are_left_out(tmp_path, kinds):
    draw = np.random.default_rng(0)
    numbers = pd.DataFrame(draw.uniform(1, 90, (40, 3)).round(1), columns=["a", "b", "c"])
    rows = numbers.assign(shop=["north", "south"] * 20, label=["x", "x", "y", "y"] * 10)
    summaries = {
        "totals": {"shop": "Total", "label": "x", **numbers.sum()},
        "averages": {"shop": "Mean", "label": "x", **numbers.mean().round(2)},
        "count": {"shop": "Total", "label": "40"},
    }
    rows.to_csv(tmp_path / "clean.csv", index=False)
    closing = pd.DataFrame([summaries[kind] for kind in kinds])
    pd.concat([rows, closing]).to_csv(tmp_path / "t.csv", index=False)
    data = load(tmp_path / "t.csv")
    assert_same(data, load(tmp_path / "clean.csv"))
    for number, kind in enumerate(kinds, 41):
        assert f"Skipped data row {number} of t.csv, which holds the {kind} of" in printed(data)


def test_each_part_and_a_test_file_may_have_totals(tmp_path):
    (tmp_path / "parts").mkdir()
    for seed, name in enumerate(["parts/a.csv", "parts/b.csv", "test.csv"]):
        rows, total = sales(seed)
        write(tmp_path / name, [*rows, total | {"units": sum(row["units"] for row in rows)}])
    data = load(tmp_path / "parts", validation=0, test=str(tmp_path / "test.csv"))
    assert [split.rows for split in data.splits.values()] == [80, 40]


def test_a_last_row_that_equals_the_sums_by_chance_is_data(table):
    signs, rare = [1, -1] * 19 + [1, 1], [0] * 37 + [1, 1, 2]
    data = load(table(shop=["a"] * 39 + ["Total"], signs=signs, rare=rare, label=[0, 1] * 20))
    assert sum(split.rows for split in data.splits.values()) == 40


def test_doubtful_columns_are_pointed_out(table):
    level = [f"<{row}" if row % 4 == 0 else row for row in range(20)] * 3
    data = load(table(level=level, sex=["male", "Male", "female"] * 20, label=["a", "a."] * 30))
    assert "'level' is mostly numbers, but also holds '<" in printed(data)
    assert "'sex' holds both 'Male' and 'male'" in printed(data)
    assert "'label' holds both 'a' and 'a.'" in printed(data)


@pytest.mark.parametrize(
    ("cells", "options", "labels"),
    [
        (["yes", " no "], {}, ("no", "yes")),
        (["TRUE", "False"], {}, (False, True)),
        (["1", "2.0", "10"], {}, (1, 2, 10)),
        (["007", "010"], {}, ("007", "010")),
        (["None", "Mild"], {}, ("Mild", "None")),
        (["0.5", "1.5"], {"task": "classification"}, (0.5, 1.5)),
        (["3.1", "3.10", "3.0"], {"task": "classification"}, ("3.0", "3.1", "3.10")),
        (["1e3", "2e3"], {"task": "classification"}, ("1e3", "2e3")),
        (["v1", "2.0", "2"], {}, ("2.0", "v1")),
        ([2**62 + 1, 2**62 + 2], {}, (2**62 + 1, 2**62 + 2)),
        ([10**20 + 1, 10**20 + 2], {}, (f"{10**20 + 1}", f"{10**20 + 2}")),
        (["0.5", "1.5"], {}, ()),
        (["1", "2"], {"task": "regression"}, ()),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_labels_keep_their_type_and_a_resume_reads_them_alike(
    table, cells, options, labels, stream
):
    path = table(x=np.arange(60) % 7, label=cells * (60 // len(cells)))
    data = load(path, stream=stream, **options)
    assert repr(data.schema.labels) == repr(labels)
    assert data.schema.task == ("classification" if labels else "regression")
    assert_same(load(path, DataContext(data.schema), stream=stream, **options), data)


def test_splits_are_stratified_and_follow_the_split_seed(table):
    path = table(x=np.arange(1000) * 1.5, label=["a"] * 900 + ["b"] * 100)
    data = load(path)
    counts = {n: whole(split).targets.bincount().tolist() for n, split in data.splits.items()}
    assert counts == {"train": [720, 80], "validation": [90, 10], "test": [90, 10]}
    assert load(path).schema == data.schema != load(path, split_seed=1).schema


@pytest.mark.parametrize("stream", [False, True])
def test_unusable_rows_are_skipped_and_weights_stay_with_their_rows(table, stream):
    labels = ["a", "a", "a", "b", None, "?", "a", "b", "a", "b"]
    path = table(x=[1, 2, 3, 5] + [9] * 6, w=[1, 2, 3, 4, 1, 1, 0, -1, None, "inf"], label=labels)
    data = load(path, weight="w", class_weights="balanced", validation=0, test=0, stream=stream)
    assert "Skipped 2 rows of t.csv with no target." in data.notes
    assert "Skipped 4 rows of t.csv whose weight is not positive and finite." in data.notes
    assert kinds(data) == {"x": "number"}
    assert whole(data.splits["train"]).weights.tolist() == [1, 2, 3, 4]
    a, b = compute_class_weight(
        "balanced", classes=np.array(["a", "b"]), y=labels[:4], sample_weight=[1, 2, 3, 4]
    )
    weights = whole(data.splits["train"], training=True).weights
    np.testing.assert_allclose(weights, [a, 2 * a, 3 * a, 4 * b], 1e-6)
    # A run that was stored before row weights counted goes on as it trained.
    options = {"weight": "w", "class_weights": "balanced", "validation": 0, "test": 0}
    data = load(path, DataContext(data.schema, split_version=1), stream=stream, **options)
    expected = compute_sample_weight("balanced", labels[:4]) * [1, 2, 3, 4]
    np.testing.assert_allclose(whole(data.splits["train"], training=True).weights, expected, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "lable"}, "no column 'lable'. Did you mean 'label'"),
        ({"exclude": ["xx"]}, "data.exclude.*Did you mean 'x'"),
        ({"weight": "label"}, "is the target"),
        ({"task": "regression"}, "holds 'a', but data.task=regression needs a number"),
        ({"target": "flag", "task": "regression"}, "needs a number"),
        ({"target": "same"}, "at least two classes"),
        ({"target": "blank"}, "No row of .* is left. Skipped 60 rows"),
        ({"target": "name"}, "60 different values in 60 rows"),
        ({"exclude": ["x", "flag"]}, "no feature column"),
        ({"class_weights": [1, 2, 3]}, r"a weight for each of \['a', 'b'\]"),
        ({"target": "x", "class_weights": "balanced"}, "needs classes"),
    ],
)
def test_checks_before_training(table, options, message):
    path = table(
        x=np.arange(60) * 1.5,
        flag=[True, False] * 30,
        same=["k"] * 60,
        blank=[None] * 60,
        name=[f"row {row} of it" for row in range(60)],
        label=["a", "b"] * 30,
    )
    with pytest.raises(UserError, match=message):
        load(path, **options)


def test_a_held_back_file_is_encoded_as_the_training_file_is(tmp_path):
    train, test = write(tmp_path / "a.csv", people()), write(tmp_path / "b.csv", people(30, 1))
    data = load(train, test=str(test))
    assert [split.rows for split in data.splits.values()] == [108, 12, 30]
    expected = torch.from_numpy(encode(data.schema, pa.Table.from_pylist(people(30, 1))))
    assert torch.equal(whole(data.splits["test"]).inputs, expected)
    extra = TableData(path=str(train), target="label").load_split(str(test), data.schema)
    assert torch.equal(whole(extra).inputs, expected)
    write(test, people(30, 2))
    assert load(train, test=str(test)).fingerprint != data.fingerprint
    write(test, [row | {"label": "maybe"} for row in people(30)])
    with pytest.raises(UserError, match="maybe"):
        load(train, test=str(test))


def test_the_overrides_in_messages_work_as_typed(cli, project):
    rows = [
        {"Body Mass (g)": 'n.d. it\'s "${x}"' if n == 5 else n * 3, "label": n // 20}
        for n in range(40)
    ]
    write(project / "t.csv", rows)
    command = ["train", "data=table", "data.path=t.csv", "data.target=label"]
    refused = cli(*command)
    assert refused.code == 2
    fixes = [shlex.split(line)[0] for line in refused.err.splitlines() if line.startswith("  '")]
    assert len(fixes) == 3
    composer = Composer()
    for fix, kind in zip(fixes, ["number", "number", "category"], strict=True):
        spec = resolve(composer.compose([*command[1:], fix])).data
        assert kinds(spec.load(DataContext())) == {"Body Mass (g)": kind}


def test_a_run_learns_a_table_and_answers_in_the_targets_units(project):
    rows = [row | {"label": 1000 + 50 * row["age"]} for row in people(300)]
    write(project / "t.csv", rows)
    data = ["data=table", "data.path=t.csv", "data.target=label", "exporter=[]"]
    run = pipeline.train([*data, "model=linear", "optimizer=lbfgs", "trainer.max_epochs=2"])
    answers = run.predict(people(20, 1))["prediction"]
    np.testing.assert_allclose(answers, [1000 + 50 * row["age"] for row in people(20, 1)], atol=20)


def test_the_named_columns_may_be_in_another_letter_case(tmp_path):
    rows = people()
    upper = [{name.upper(): value for name, value in row.items()} for row in rows]
    options = {"weight": "age", "exclude": ["city"]}
    clean = load(write(tmp_path / "clean.csv", rows), **options)
    assert_same(load(write(tmp_path / "upper.csv", upper), **options), clean)
    twins = write(tmp_path / "twins.csv", [row | {"Label": "no"} for row in upper])
    with pytest.raises(UserError, match="no column 'label'"):
        load(twins)
