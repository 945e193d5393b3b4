"""Copies share a split, and a warm start holds out no row that its ancestors trained on."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tables import assert_same, load, whole

from pipeline.components.data.arrays.specs import Arrays
from pipeline.components.data.copies import with_ancestors
from pipeline.components.data.images.specs import Images
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import DataContext

PLAIN = DataContext(split_version=1)
WAYS = [{}, {"stream": True}, {"folds": 4, "fold": 1}, {"group": "who"}, {"time": "day"}]


def noise(rows, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 3)), columns=["a", "b", "c"])
    numbers = np.arange(rows)
    return frame.assign(who=numbers // 3, day=numbers // 2, label=random.choice(["x", "y"], rows))


def saved(frame, path):
    frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_csv(path, index=False)
    return path


def rows_by_split(data):
    """As the model gets them."""
    return {
        name: Counter(row.numpy().tobytes() for row in whole(split).inputs)
        for name, split in data.splits.items()
    }


def assert_apart(data):
    rows = rows_by_split(data)
    assert list(rows) == ["train", "validation", "test"]
    assert len(set().union(*rows.values())) == sum(map(len, rows.values()))


def warm(parent):
    return DataContext(parent.schema, inherited=parent.row_splits)


@pytest.mark.parametrize(
    ("options", "copies"), [*((way, 800) for way in WAYS), *((way, 6) for way in WAYS[:3])]
)
def test_a_tables_copies_share_a_split_which_a_reload_repeats(tmp_path, options, copies):
    frame = noise(400)
    frame = pd.concat([frame, frame.sample(copies, replace=True, random_state=0)])
    path = saved(frame.assign(row_id=np.arange(len(frame))), tmp_path / "t.csv")
    data = load(path, **options)
    assert_apart(data)
    assert sum(split.rows for split in data.splits.values()) == len(frame)
    assert data.splits["test"].rows == pytest.approx(len(frame) / 10, rel=0.15)
    assert not any("repeat" in warning for warning in data.warnings)
    assert_same(load(path, DataContext(data.schema), **options), data)


def test_a_copy_in_another_group_is_not_scored(tmp_path):
    frame = noise(300).drop(columns="day")
    path = saved(pd.concat([frame, frame[:150].assign(who=frame.who + 500)]), tmp_path / "t.csv")
    data = load(path, group="who")
    assert_apart(data)
    assert any(note.startswith("Left out") for note in data.notes)


def test_a_few_copies_move_no_other_row(tmp_path):
    frame = noise(1000)
    path = saved(pd.concat([frame, frame[:15]]), tmp_path / "t.csv")
    moved = load(path).row_splits.splits != load(path, PLAIN).row_splits.splits
    assert moved.any()
    assert not moved[15:1000].any()


@pytest.mark.parametrize("copies", [10, 500])
def test_folds_validate_each_copy_once_and_share_the_test_rows(tmp_path, copies):
    frame = noise(500)
    path = saved(pd.concat([frame, frame[:copies]]), tmp_path / "t.csv")
    splits = np.stack([load(path, folds=3, fold=n).row_splits.splits for n in range(3)])
    is_test = splits[0] == 2
    assert (splits[:, is_test] == 2).all()
    assert ((splits[:, ~is_test] == 1).sum(axis=0) == 1).all()


@pytest.mark.parametrize("kind", ["independent", "redundant", "redundant and exact"])
def test_rows_that_repeat_naturally_keep_the_plain_split(tmp_path, kind):
    random = np.random.default_rng(0)
    cities = random.integers(40, size=(4, 2000))
    cities = cities % 4 if kind == "independent" else cities[[0, 0, 0, 0]]
    frame = pd.DataFrame(cities.T, columns=list("abcd")).map("c{}".format)
    flips = random.random(2000) < (0 if "exact" in kind else 0.2)
    path = saved(frame.assign(label=(cities[0] % 2 == 0) ^ flips), tmp_path / "t.csv")
    data = load(path)
    assert_same(data, load(path, PLAIN))
    assert_same(load(path, warm(data), split_seed=5), data)


def test_a_census_keeps_the_plain_split_until_its_rare_rows_are_copied_too(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.geometric(0.4, (4000, 6)), columns=list("abcdef"))
    frame = frame.assign(twin=frame.a, label=random.random(4000) < 0.3)
    path = saved(frame, tmp_path / "t.csv")
    assert frame.duplicated().sum() > 300
    assert_same(load(path), load(path, PLAIN))
    splits = load(saved(pd.concat([frame, frame]), path)).row_splits.splits
    assert (splits[:4000] == splits[4000:])[frame.a > 4].all()


def test_copies_among_arrays_share_a_split(tmp_path):
    frame = noise(200)
    np.savez(tmp_path / "a.npz", x=np.tile(frame[["a", "b", "c"]], (3, 1)), y=np.tile(frame.a, 3))
    assert_apart(Arrays(path=str(tmp_path / "a.npz")).load(DataContext()))


def test_the_same_pixels_share_a_split_in_any_format_and_class(tmp_path):
    random = np.random.default_rng(0)
    for number in range(40):
        image = Image.fromarray(random.integers(256, size=(4, 4), dtype=np.uint8))
        for label, suffix in [(number % 2, "png"), (number % 2, "bmp"), (number % 3 % 2, "tiff")]:
            (tmp_path / str(label)).mkdir(exist_ok=True)
            image.save(tmp_path / str(label) / f"{number}.{suffix}")
    assert_apart(Images(path=str(tmp_path)).load(DataContext()))
    given = Images(path=str(tmp_path), test=str(tmp_path), validation=0).load(DataContext())
    assert "120 of the 120 rows given as the test split" in given.warnings[0]


@pytest.mark.parametrize("options", WAYS)
def test_no_ancestors_training_row_is_held_out_along_a_chain(tmp_path, options):
    frame = noise(900)
    # Grown and reordered, then without its first rows, then whole again and in another format.
    tables = [frame[:400], frame[:500].sample(frac=1, random_state=0), frame[200:700], frame]
    context, trained = DataContext(), set()
    for table, name in zip(tables, ["1.csv", "2.csv", "3.csv", "4.parquet"], strict=True):
        data = load(saved(table, tmp_path / name), context, **options)
        rows = rows_by_split(data)
        trained |= rows["train"].keys()
        assert not trained & (rows["validation"].keys() | rows["test"].keys())
        assert data.splits["test"].rows >= 0.07 * len(table)
        context = DataContext(
            data.schema, inherited=with_ancestors(data.row_splits, context.inherited)
        )


@pytest.mark.parametrize("options", [*WAYS, {"group": "who", "time": "day"}])
def test_a_warm_start_on_the_same_table_keeps_its_split(tmp_path, options):
    path = saved(noise(300), tmp_path / "t.csv")
    parent = load(path, **options)
    assert_same(load(path, warm(parent), **options), parent)


def test_a_warm_start_says_when_nothing_is_left_to_hold_out(tmp_path):
    path = saved(noise(200), tmp_path / "t.csv")
    child = load(path, warm(load(path, test=0, validation=0)), validation=0)
    assert list(child.splits) == ["train"]
    assert "no row is left for the test split" in child.warnings[0]
    with pytest.raises(UserError, match="Validate on the fold"):
        load(path, warm(load(path, folds=3, fold=0)), folds=3, fold=1)


def test_a_warm_start_can_train_on_the_rows_that_were_held_out(tmp_path):
    frame = noise(1000)
    parent = load(saved(frame, tmp_path / "t.csv"))
    path = saved(frame[parent.row_splits.splits > 0], tmp_path / "held.csv")
    assert load(path, warm(parent)).splits["train"].rows == 160


def folder_of_copies(path, different):
    """Each class has 20 images, which are copies of this many different ones."""
    for label, count in enumerate(different):
        (path / f"class{label}").mkdir()
        for number in range(20):
            image = Image.new("L", (4, 4), 25 * label + number % count)
            image.save(path / f"class{label}/{number}.png")
    return Images(path=str(path))


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_classes_that_are_each_copies_of_one_image_are_refused_with_the_cause(tmp_path, classes):
    with pytest.raises(UserError, match="opies of a row share a split"):
        folder_of_copies(tmp_path, [1] * classes).load(DataContext())


@pytest.mark.parametrize("folds", [{}, {"folds": 3, "fold": 0}])
def test_moving_copies_leaves_every_class_a_training_row(tmp_path, folds):
    spec = folder_of_copies(tmp_path, [1, 1, 1, 1, 20, 20, 20, 20, 20, 20])
    warnings = []
    for seed in range(3):
        data = spec.model_copy(update={"split_seed": seed, **folds}).load(DataContext())
        assert len(whole(data.splits["train"]).targets.unique()) == 10
        assert_apart(data)
        warnings += data.warnings
    assert not folds or any("would have no training row, because copies" in w for w in warnings)
