"""A streamed epoch is a permutation of the rows, and can start at any batch."""

import dataclasses
import mmap
import os
import random

import numpy as np
import pytest
import torch
from tables import assert_same, load, people, whole, write

from pipeline.components.data.table import division, formats, splits, targets
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import DataContext, Plan, Schema


def numbered(pieces, pool_rows):
    """A split whose input, target and weight all tell the row's number."""
    schema = Schema(task="regression", input_shape=(1,), outputs=1)
    split = splits.StreamedSplit(schema, pool_rows, weighted=True)
    for size in pieces:
        rows = np.arange(split.rows, split.rows + size, dtype=np.float32)
        split.append(rows[:, None], rows[:, None], rows + 1)
    return split


def numbers(split, plan, **changes):
    batches = list(split.batches(dataclasses.replace(plan, **changes)))
    for batch in batches:
        assert torch.equal(batch.inputs, batch.targets)
        assert torch.equal(batch.inputs[:, 0] + 1, batch.weights)
    return [batch.inputs[:, 0].int().tolist() if batch.share else [] for batch in batches]


@pytest.mark.parametrize("seed", range(12))
def test_an_epoch_is_a_permutation_that_can_start_anywhere(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(splits, "BLOCKS_IN_A_POOL", draw.choice([1, 4, 256]))
    pieces = [draw.randint(1, 60) for _ in range(draw.randint(1, 4))]
    split = numbered(pieces, draw.choice([1, 5, 32, 100, 1000]))
    plan = Plan(
        batch_size=draw.choice([3, 16, 50]),
        shuffle=draw.random() < 0.7,
        seed=seed,
        epoch=draw.randrange(3),
        every_nth=draw.choice([1, 1, 2, 7]),
    )
    epoch = numbers(split, plan)
    order = [row for batch in epoch for row in batch]
    assert (sorted(order) if plan.shuffle else order) == list(range(0, sum(pieces), plan.every_nth))
    assert len(epoch) == split.batch_count(plan)
    assert all(len(batch) == plan.batch_size for batch in epoch[:-1])
    for start in range(len(epoch) + 1):
        assert numbers(split, plan, start=start) == epoch[start:]
    for rank in range(2):
        assert numbers(split, plan, rank=rank, world_size=2) == [b[rank::2] for b in epoch]


def test_a_sorted_file_mixes_although_the_pool_is_small():
    split, plan = numbered([20_000], 2000), Plan(batch_size=500, shuffle=True)
    epoch = numbers(split, plan)
    assert all(8000 < np.mean(batch) < 12_000 for batch in epoch)
    assert epoch != numbers(split, plan, epoch=1)
    assert epoch != numbers(split, plan, seed=1)


def test_streaming_gives_the_same_rows_as_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_CELLS", 1)
    path = write(tmp_path / "t.csv", people(2500))
    in_memory = load(path, validation=0, test=0)
    assert_same(load(path, validation=0, test=0, stream=True), in_memory)
    monkeypatch.setattr(splits, "MEMORY_INPUT_BYTES", 1000)
    too_wide = load(path, validation=0, test=0)
    assert isinstance(too_wide.splits["train"], splits.StreamedSplit)
    assert_same(too_wide, in_memory)


def test_streamed_splits_are_stratified_and_fitted_on_a_sample_of_training(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_CELLS", 1)
    monkeypatch.setattr(division, "FIT_ROWS", 1000)
    rows = [{"x": row + 0.5, "label": "late" if row >= 4500 else "early"} for row in range(5000)]
    data = load(write(tmp_path / "t.csv", rows), stream=True)
    (column,) = data.schema.preprocessing["columns"]
    assert column["mean"] == pytest.approx(2500, abs=150)
    seen = []
    for split, share in zip(data.splits.values(), (0.8, 0.1, 0.1), strict=True):
        batch = whole(split)
        assert batch.targets.bincount().tolist() == pytest.approx(
            [4500 * share, 500 * share], abs=6
        )
        seen += (batch.inputs[:, 0] * column["scale"] + column["mean"]).int().tolist()
    assert sorted(seen) == list(range(5000))


def test_a_resume_streams_too_although_it_reads_fewer_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "MEMORY_CELLS", 250)
    path = write(tmp_path / "t.csv", [{"x": n % 9, "same": 1, "label": n % 2} for n in range(100)])
    data = load(path)
    assert isinstance(data.splits["train"], splits.StreamedSplit)
    assert_same(load(path, DataContext(data.schema)), data)


def test_a_streamed_run_resumes_mid_epoch_bit_for_bit(cli, project):
    write(project / "t.csv", people(300))
    command = ["train", "data=table", "data.path=t.csv", "data.target=label", "exporter=[]"]
    command += ["data.stream=true", "data.shuffle_pool=50", "data.batch_size=32", "monitor=[]"]
    command += ["model=linear", "baseline=none"]
    assert cli(*command, "trainer.max_steps=20", "hydra.run.dir=whole").code == 0
    assert cli(*command, "trainer.max_steps=11", "hydra.run.dir=parts").code == 0
    assert cli("resume", "parts", "trainer.max_steps=20").code == 0
    weights = [(project / name / "model.safetensors").read_bytes() for name in ("whole", "parts")]
    assert weights[0] == weights[1]


def test_reading_needs_no_pread_and_no_file_position(monkeypatch):
    monkeypatch.delattr("os.pread", raising=False)  # As on Windows.
    split = numbered([30_000], 30_000)
    assert split.offsets[-1] > 2 * mmap.ALLOCATIONGRANULARITY
    position = os.lseek(split.file.fileno(), 5, os.SEEK_SET)  # Forks share it.
    assert np.concatenate(numbers(split, Plan(1000))).tolist() == list(range(30_000))
    assert os.lseek(split.file.fileno(), 0, os.SEEK_CUR) == position


@pytest.mark.parametrize("labels", [["10", "007", "7"], ["0", "1", "2+"], ["", "yes", "no"]])
def test_a_sorted_file_has_the_same_labels_streamed_as_in_memory(tmp_path, monkeypatch, labels):
    monkeypatch.setattr(formats, "CHUNK_CELLS", 1)  # Each label's rows fill a chunk of 1,024.
    lines = (f"{label},{row % 89}.5" for label in labels for row in range(1100))
    (path := tmp_path / "sorted.csv").write_text("\n".join(["label,size", *lines]))
    streamed, whole = (load(path, stream=stream).schema.labels for stream in (True, False))
    assert streamed == whole == tuple(sorted(filter(None, labels)))


def test_stray_cells_among_a_streamed_files_numbers_are_refused(table):
    amounts = [str(row % 40) for row in range(5000)] + list("abcdefghijkl")
    with pytest.raises(UserError, match="holds 'a', which is not a number"):
        load(table(x=np.arange(5012) % 7, label=amounts), stream=True)
