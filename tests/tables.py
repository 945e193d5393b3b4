"""Small tables for the tests, and ways to load and compare them."""

import csv
import datetime as dt
import random

import torch

from pipeline.components.data.table.specs import TableData
from pipeline.core.plugin.data import DataContext, Plan


def people(count=120, seed=0):
    draw = random.Random(seed)

    def sometimes(value):
        return None if draw.random() < 0.15 else value

    return [
        {
            "age": (age := draw.randint(18, 90)),
            "income": sometimes(round(draw.uniform(-500, 90_000), 2)),
            "city": sometimes(draw.choice(["Oslo", "New York", "Zürich"])),
            "member": draw.random() < 0.5,
            "joined": sometimes(dt.date(2020, 1, 1) + dt.timedelta(draw.randrange(1000))),
            "label": "yes" if age > 70 else "no",
        }
        for _ in range(count)
    ]


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def load(path, context=None, target="label", **options):
    return TableData(path=str(path), target=target, **options).load(context or DataContext())


def whole(split, **plan):
    """All of a split's rows as one batch."""
    (batch,) = split.batches(Plan(batch_size=split.rows, **plan))
    return batch


def assert_same(data, expected):
    assert data.schema.labels == expected.schema.labels
    assert list(data.splits) == list(expected.splits)
    for name, split in data.splits.items():
        got, wanted = whole(split), whole(expected.splits[name])
        assert torch.equal(got.inputs, wanted.inputs)
        assert torch.equal(got.targets, wanted.targets)
