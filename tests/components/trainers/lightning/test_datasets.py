"""A user's Dataset: its copies, a warm start's parent, and state that no checkpoint holds."""

import collections
import dataclasses
import importlib
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import pipeline
from pipeline.components.data.custom.hidden_state import StateWatch
from pipeline.components.data.custom.specs import CustomData
from pipeline.components.data.custom.splits import DatasetSplit
from pipeline.core.plugin.data import DataContext, Plan

SOURCE = """
import torch


def rows(count=100, copies=1, shape=(4,), kind="pairs"):
    draws = torch.Generator().manual_seed(0)
    made = [(torch.randn(*shape, generator=draws), number % 2) for number in range(count)] * copies
    if kind == "categories":
        return [((x > 0).float(), y) for x, y in made]
    if kind == "named":
        return [{"left": x, "right": -x, "label": y} for x, y in made]
    return Stream(made) if kind == "stream" else made


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)
"""


@pytest.fixture
def made(project, monkeypatch):
    Path("made.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(project)
    return importlib.import_module("made")


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize(
    "arguments",
    [{}, {"shape": [40, 40]}, {"kind": "named"}, {"kind": "stream", "count": 130}],
    ids=str,
)
def test_copies_on_both_sides_of_the_split_get_a_warning(made, arguments, copies):
    spec = CustomData.model_validate({"_target_": "made.rows", "copies": copies, **arguments})
    warnings = spec.load(DataContext()).warnings
    assert ["duplicates of training rows" in text for text in warnings] == [True] * (copies - 1)


def test_rows_that_repeat_by_chance_get_no_warning(made):
    spec = CustomData.model_validate({"_target_": "made.rows", "kind": "categories", "count": 400})
    assert spec.load(DataContext()).warnings == []


def test_a_warm_start_on_a_dataset_that_has_grown_gets_a_warning(made):
    options = ["data=custom", "data._target_=made.rows", "trainer.max_steps=1", "exporter=[]"]
    options.append(f"model.init_from={pipeline.train(options).path}")
    for count, has_leak in [(100, False), (120, True)]:
        warnings = pipeline.train([*options, f"+data.count={count}"]).result.warnings
        assert any("possible leak" in text for text in warnings) == has_leak


@dataclasses.dataclass(slots=True)
class Cursor:
    position: int = 0


class Holding:
    def __init__(self, state, advance):
        self.state, self.advance = state, advance
        self.table, self.rows = pd.DataFrame({"x": range(8)}), list(torch.ones(100, 2))

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.advance(self.state)
        return self.table["x"][index]


STATES = {
    "dict": (collections.Counter, lambda state: state.update(["reads"])),
    "list": (lambda: [0, 1, 2], list.reverse),
    "deque": (collections.deque, lambda state: state.append(0)),
    "set": (set, lambda state: state.add(len(state))),
    "object": (lambda: {"at": [Cursor()]}, lambda state: setattr(state["at"][0], "position", 1)),
    "tensor": (lambda: torch.zeros(3, 3), lambda state: state.add_(1)),
    "generator": (lambda: [np.random.default_rng(0)], lambda state: state[0].random()),
    "iterator": (lambda: {"rows": itertools.count()}, lambda state: next(state["rows"])),
    "nothing": (lambda: {"size": 8}, len),
}


@pytest.mark.parametrize("kind", STATES)
def test_state_is_noticed_wherever_a_dataset_keeps_it(capsys, kind):
    make, advance = STATES[kind]
    trained, fresh = (DataLoader(Subset(Holding(make(), advance), [0, 1, 2])) for _ in range(2))
    watch = StateWatch(trained)
    list(trained)
    StateWatch(fresh).warn_if_lost(watch.changes())
    assert ("changes in training" in capsys.readouterr().err) == (kind != "nothing")


def test_state_in_a_worker_is_noticed_in_mid_epoch(capfd):
    make, advance = STATES["dict"]
    split = DatasetSplit(Holding(make(), advance), np.arange(8), workers=1)
    list(split.raw_batches(Plan(2, start=1)))
    assert capfd.readouterr().err.count("Holding.state changes in training") == 1
