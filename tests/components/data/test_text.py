import re
from pathlib import Path

import numpy as np
import pytest
import torch

import pipeline
from pipeline import DataContext, UserError
from pipeline.components.data.text.specs import TextData
from pipeline.components.models.build import load_data
from pipeline.core.config.compose import Composer
from pipeline.core.plugin.data import Plan

TINY = ["data=text", "data.path=t.txt", "model.width=8", "model.layers=1", "trainer=stacked"]
TINY += ["trainer.max_steps=1", "exporter=[]", "baseline=none"]


@pytest.fixture
def counting(tmp_path):
    """Each byte is its own position, and the file is not valid UTF-8."""
    (tmp_path / "bytes.bin").write_bytes(bytes(range(250)))
    return str(tmp_path / "bytes.bin")


def load(path, **options):
    return TextData(path=path, **{"context_length": 8} | options).load(DataContext())


def everything(split, **plan):
    return next(split.batches(Plan(1000, **plan)))


def test_the_file_is_split_by_position_and_each_target_is_the_next_byte(counting):
    data = load(counting)
    spans = {"train": range(192), "validation": range(200, 224), "test": range(225, 249)}
    for name, span in spans.items():
        batch = everything(data.splits[name])
        assert batch.inputs.flatten().tolist() == list(span)
        assert torch.equal(batch.targets, batch.inputs + 1)
    assert np.array_equal(data.sample, everything(data.splits["train"]).inputs)


def test_each_epoch_cuts_elsewhere_and_stays_within_the_training_text(counting):
    split = load(counting, context_length=9).splits["train"]
    epochs = [everything(split, training=True, shuffle=True, epoch=n) for n in range(40)]
    assert {int(batch.inputs.min()) for batch in epochs} == set(range(9))
    assert max(int(batch.targets.max()) for batch in epochs) == 199
    assert all(torch.equal(batch.targets, batch.inputs + 1) for batch in epochs)


def test_a_split_can_be_a_file_of_its_own(counting, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text("nine byte")
    data = load(counting, validation=0, test=str(other))
    assert {name: split.rows for name, split in data.splits.items()} == {"train": 31, "test": 1}
    for split in (data.splits["test"], TextData().load_split(str(other), data.schema)):
        assert bytes(everything(split).targets[0].tolist()) == b"ine byte"
    other.write_text("nine bits")
    assert load(counting, validation=0, test=str(other)).fingerprint != data.fingerprint


def test_the_default_text_does_not_repeat_its_test_part_in_training():
    data = load(None)
    splits = data.splits
    assert data.warnings == []
    train, test = (splits[name].text.tobytes() for name in ("train", "test"))
    passages = [test[start : start + 200] for start in range(0, len(test) - 200, 200)]
    assert len(train) > 100_000
    assert sum(passage in train for passage in passages) < 0.05 * len(passages)


def noise(size, seed):
    return np.random.default_rng(seed).bytes(size)


def test_held_out_text_that_repeats_the_training_text_is_pointed_out(tmp_path, monkeypatch):
    path, text = tmp_path / "t.txt", noise(90_000, 0)
    path.write_bytes(text + text[7:5007] + noise(5000, 1))
    data = load(str(path))
    (warning,) = data.warnings
    share = re.match(r"possible leak: about (\d+)% of the test text is in the training", warning)
    assert int(share[1]) == pytest.approx(50, abs=20)
    given = load(str(path), validation=0, test=str(path))
    assert "100% of the test text" in given.warnings[0]
    monkeypatch.setattr("pipeline.components.data.text.load.HASHED_AT_ONCE", 1000)
    assert np.array_equal(load(str(path)).row_splits.keys, data.row_splits.keys)


def test_a_warm_start_points_out_held_out_text_that_any_ancestor_trained_on(project):
    def settings(text, parent=None):
        Path("t.txt").write_bytes(text)
        return [*TINY, f"model.init_from={parent.path}"] if parent else TINY

    old, new = noise(10_000, 0), noise(40_000, 1)
    first = pipeline.train(settings(old))
    assert load_data(Composer().config(settings(old + new, first))).warnings == []
    second = pipeline.train(settings(new, first))
    warnings = load_data(Composer().config(settings(new + old, second))).warnings
    assert len(warnings) == 2
    assert all("was trained on by model.init_from" in warning for warning in warnings)


def test_text_that_cannot_be_used_is_explained(counting, tmp_path):
    (tmp_path / "empty").touch()
    for path, message in [("empty", "is empty"), ("missing", "No such file"), ("", "directory")]:
        with pytest.raises(UserError, match=f"data.path: .*{message}"):
            load(str(tmp_path / path))
    with pytest.raises(UserError, match=r"validation split has 25 bytes.*data\.context_length"):
        load(counting, context_length=64)
