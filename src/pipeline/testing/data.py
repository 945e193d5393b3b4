"""The contract of a data plugin."""

import dataclasses
import itertools
from typing import Any

import torch

from pipeline.api.online.specs import Online
from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.models.build import load_data
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.data import Batch, Data, Inputs, Plan, Split
from pipeline.testing.short_runs import RunSuite
from pipeline.testing.suite import Skip, checks, require

# A large data set is judged by this many of its first batches.
BATCHES = 100
PLAIN = Plan(64)
SHUFFLED = Plan(16, training=True, shuffle=True, seed=1, epoch=1)


def _first(split: Split, plan: Plan, count: int = BATCHES) -> list[Batch]:
    return list(itertools.islice(split.batches(plan), count))


def _rows(batches: list[Batch]) -> list[bytes]:
    """Returns each row's bytes, without the zeros that pad a row to its batch's length."""
    return [
        b"".join(values.cpu().numpy().tobytes().rstrip(b"\0") for values in row)
        for batch in batches
        for row in zip(*_tensors(batch.inputs), strict=True)
    ]


def _tensors(inputs: Inputs) -> list[Any]:
    return list(inputs.values()) if isinstance(inputs, dict) else [inputs]


class DataChecks(RunSuite):
    @checks(
        "loads",
        "Return x and y from `arrays`, or from `load` a pipeline.Data with a train split.",
        vital=True,
    )
    def loads(self) -> str:
        if isinstance(self.subject.spec, Online):
            raise Skip("its rows come from Python, through pipeline.OnlineTrainer")
        require(isinstance(self.data, Data), f"`load` returned a {type(self.data).__name__}.")
        require("train" in self.data.splits, "There is no train split.")
        splits = self.data.splits.items()
        return ", ".join(f"{s.rows:,} {name}" for name, s in splits if s.rows is not None)

    @checks(
        "gives batches that fit its schema",
        "Give finite inputs of schema.input_shape, and class indices below schema.outputs.",
        vital=True,
    )
    def schema(self) -> None:
        schema = self.data.schema
        if schema.task is None:
            raise Skip("its batches are for a LightningModule of your own")
        for name, split in self.data.splits.items():
            batches = _first(split, PLAIN)
            for inputs, targets, *_ in batches:
                if not schema.named_inputs:
                    shape = tuple(inputs.shape[1:])
                    require(shape == schema.input_shape, f"A {name} row has the shape {shape}.")
                is_finite = all(values.isfinite().all() for values in (*_tensors(inputs), targets))
                require(is_finite, f"A {name} batch holds NaN or infinity.")
                in_range = 0 <= targets.min() <= targets.max() < schema.outputs
                require(in_range or targets.is_floating_point(), f"A {name} class is out of range.")
            count = sum(batch.rows for batch in batches)
            is_right = len(batches) == BATCHES or split.rows in (None, count)
            require(is_right, f"The {name} split claims {split.rows} rows, and gave {count}.")

    @checks(
        "loads the same rows every time",
        "Seed every generator from self.split_seed, and sort the files that you list.",
    )
    def repeats(self) -> None:
        again = load_data(self.config)
        require(
            again.fingerprint == self.data.fingerprint, "A second load has another fingerprint."
        )
        for name, split in self.data.splits.items():
            is_same = _rows(_first(split, PLAIN)) == _rows(_first(again.splits[name], PLAIN))
            require(is_same, f"A second load has other {name} rows.")

    @checks(
        "keeps scored rows out of training",
        "Give each row to one split. Leave out x_test and x_validation to have them drawn.",
    )
    def apart(self) -> None:
        trained = _rows(_first(self.data.splits["train"], PLAIN))
        known = set(trained)
        if len(known) < 0.9 * len(trained):
            raise Skip("equal rows are common within the training split")
        for name in self.data.splits.keys() - {"train"}:
            scored = _rows(_first(self.data.splits[name], PLAIN))
            shared = sum(row in known for row in scored)
            require(shared <= len(scored) / 4, f"{shared} of {len(scored)} {name} rows train too.")

    @checks(
        "goes on at any batch",
        "Make each batch a function of the Plan alone: its seed, epoch and position.",
    )
    def resumes(self) -> None:
        train, later = self.data.splits["train"], dataclasses.replace(SHUFFLED, start=1)
        with isolated_randomness(1):
            expected = _rows(_first(train, SHUFFLED, 4)[1:])
        with isolated_randomness(2):
            found = _rows(_first(train, later, 3))
        require(found == expected, "A pass from the second batch differs from the whole pass.")

    @checks(
        "shares each batch among ranks",
        "Give each rank its own rows of the batch, by plan.rank and plan.world_size.",
    )
    def ranks(self) -> None:
        if isinstance(self.subject.spec, Custom):
            raise Skip("your own loaders stay per rank")
        train = self.data.splits["train"]
        plans = [dataclasses.replace(PLAIN, rank=rank, world_size=2) for rank in (0, 1)]
        parts = [batch for plan in plans for batch in _first(train, plan, 1) if batch.share]
        is_whole = sorted(_rows(parts)) == sorted(_rows(_first(train, PLAIN, 1)))
        require(is_whole, "Two ranks' rows are not those that one rank gets.")

    @checks(
        "trains a model", "Choose a model that reads it, with model=... or the spec's `implies`."
    )
    def trains(self) -> str:
        weights = self.whole.weights().values()
        require(all(torch.isfinite(value).all() for value in weights), "The weights became NaN.")
        return f"model={self.config.model.name}, {len(self.whole.reports)} steps"
