"""Finds the rows on which two runs can be compared: those that neither has learnt from.

A run has learnt from its training rows, from the validation rows that chose its weights, and from
both kinds of the runs that it was started from.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from pipeline.components.data.copies import (
    NO_SPLIT,
    TEST,
    TRAIN,
    VALIDATION,
    Codes,
    RowKeys,
    earlier_splits,
)
from pipeline.components.models.seen_rows import (
    KEYED_DATA,
    UNRECORDED,
    read_keyed_rows,
    read_row_splits,
    rows_behind,
    validation_behind,
)
from pipeline.components.trainers.lightning.kept import session_of
from pipeline.components.trainers.lightning.user_data import lightning_reads_loaders
from pipeline.core.compat.torch import tree_leaves
from pipeline.core.config.references import texts
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Batch, Data, DataSpec, Plan, RowSplits, Schema, Split
from pipeline.run.saved.evaluate import training_data
from pipeline.run.saved.export import read_config
from pipeline.run.saved.network import rebuild_or_stand_in
from pipeline.run.saved.output import is_present
from pipeline.store.folder import RunFolder
from pipeline.store.inputs import ROWS_FILE
from pipeline.store.lineage import parent_path, trained_by

MOST_OF_A_TABLE = 0.99
"""A file that holds this share of a run's rows counts as that run's table."""


class Contestant(NamedTuple):
    name: str
    """What messages call it."""
    folder: RunFolder
    config: Config
    model: nn.Module
    schema: Schema
    """Its own schema, with any labels that only the other run knows added at the end."""


class SharedRows(NamedTuple):
    data: list[Data]
    """For each run, the rows as its model takes them, in the split `test`."""
    source: str
    groups: NDArray[Any] | None = None


def shared_rows(runs: list[Contestant], path: str | None) -> SharedRows:
    """Returns the unseen rows of the file, or else of the first run's test split.

    Raises UserError if the records cannot show which rows are unseen.
    """
    spec = runs[0].config.data
    if isinstance(spec, KEYED_DATA):
        return _rows_by_keys(runs, spec, path)
    if path is None:
        return _same_test_splits(runs)
    for run in runs:
        _refuse_training_file(run, path)
    splits = [run.config.data.load_split(path, run.schema) for run in runs]
    return SharedRows([_as_data(*pair) for pair in zip(runs, splits, strict=True)], path)


def _as_data(run: Contestant, split: Split) -> Data:
    return Data(run.schema, {"test": split}, "", None)


def _rows_by_keys(runs: list[Contestant], spec: DataSpec, path: str | None) -> SharedRows:
    """Reads the rows once for each run, since a run knows a row by the columns that it reads."""
    records = [_records(run, spec, must_be_whole=path is None) for run in runs]
    is_cut = path is None and TEST in records[0][0].splits
    if not (path or is_cut or spec.test):
        raise UserError(f"{runs[0].name} has no test rows.")
    file = spec.test if path is None and isinstance(spec.test, str) else path
    part = "" if file or is_cut else "test"
    read = [read_keyed_rows(spec, run.schema, file, part) for run in runs]
    if len({len(rows.keys.keys) for rows in read}) > 1:
        raise UserError("The two runs do not read the same rows from the data.")
    is_unseen = np.ones(len(read[0].keys.keys), bool)
    if is_cut:
        is_unseen = earlier_splits(read[0].keys, records[0][0]) == TEST
    for rows, own_records in zip(read, records, strict=True):
        for record in own_records:
            is_unseen &= ~np.isin(_splits_in(record, rows.keys, is_cut), [TRAIN, VALIDATION])
    data = [
        _as_data(run, _Picked(rows.split, is_unseen)) for run, rows in zip(runs, read, strict=True)
    ]
    groups = None if read[0].groups is None else read[0].groups[is_unseen]
    return SharedRows(data, file or f"the test split of {runs[0].name}", groups)


def _splits_in(record: RowSplits, rows: RowKeys, is_training_data: bool) -> Codes:
    """Returns the split that each row had in a run.

    A row that repeats by chance is new if it comes from another table than the run's.
    """
    splits = earlier_splits(rows, record)
    holds_table = (splits != NO_SPLIT).sum() >= MOST_OF_A_TABLE * len(record.keys)
    if not (is_training_data or holds_table):
        splits[rows.is_common] = NO_SPLIT
    return splits


def _records(run: Contestant, spec: DataSpec, must_be_whole: bool) -> list[RowSplits]:
    """Returns what is known of the rows that a run and its ancestors read, its own first."""
    folder = run.folder
    found = [rows_behind(folder, spec)[0]]
    validated = validation_behind(folder)
    whose = f"{run.name}, or the weights that it began from," if parent_path(folder) else run.name
    for record, verb in ((found[0], "trained"), (validated, "validated")):
        if must_be_whole and (record is None or UNRECORDED in record.splits):
            raise UserError(f"There is no record of the rows that {whose} {verb} on.")
    if found[0] and (folder.path / ROWS_FILE).is_file():
        # The records stay apart, since a test row may have been an ancestor's validation row.
        found = [read_row_splits(folder), read_row_splits(folder, "inherited_")]
    return [record for record in (*found, validated) if record is not None]


class _Picked(Split):
    """Some rows of a split, for one pass in order."""

    def __init__(self, split: Split, is_picked: NDArray[np.bool_]) -> None:
        self._split, self._is_picked = split, torch.from_numpy(is_picked)
        self.rows = int(is_picked.sum())

    def batch_count(self, plan: Plan) -> int | None:
        return sum(bool(part.any()) for part in self._is_picked.split(plan.batch_size))

    def batches(self, plan: Plan) -> Iterator[Batch]:
        parts = self._is_picked.split(plan.batch_size)
        for batch, picks in zip(self._split.batches(Plan(plan.batch_size)), parts, strict=True):
            rows = int(picks.sum())
            if rows:
                weights = None if batch.weights is None else batch.weights[picks]
                weight = float(rows if weights is None else weights.sum())
                yield Batch(batch.inputs[picks], batch.targets[picks], weights, rows, weight)


def _same_test_splits(runs: list[Contestant]) -> SharedRows:
    """Returns the test split, which both runs and all their ancestors must have held out."""
    data = [_own_data(run) for run in runs]
    wanted = _test_digest(runs[0], data[0])
    for run, own in zip(runs, data, strict=True):
        if run is not runs[0] and _test_digest(run, own) != wanted:
            raise UserError("The two runs hold out different test rows.")
        for ancestor in _ancestors(run):
            if _test_digest(ancestor, _own_data(ancestor)) != wanted:
                raise UserError(f"{run.name} began from a run that held out other test rows.")
    return SharedRows(data, "the test split of both")


def _own_data(run: Contestant) -> Data:
    try:
        data = training_data(run.folder, run.config, run.folder.read_schema(), was_changed=False)
    except UserError as error:
        raise UserError(f"{run.name}: {str(error).splitlines()[0]}") from error
    if "test" not in data.splits:
        raise UserError(f"{run.name} has no test rows.")
    return data


def _ancestors(run: Contestant) -> Iterator[Contestant]:
    path, parent = parent_path(run.folder), run.folder.read_result().parent
    if path is None:
        return
    folder = trained_by(parent.path if parent and not path.exists() else str(path))
    if not (parent and folder and folder.read_result().started_at == parent.started_at):
        raise UserError(f"{run.name} began from weights whose training rows are not on record.")
    config = read_config(folder)
    model = rebuild_or_stand_in(folder, config, to_score=True)
    ancestor = Contestant(str(folder), folder, config, model, folder.read_schema())
    yield from (ancestor, *_ancestors(ancestor))


def _test_digest(run: Contestant, data: Data) -> list[bytes]:
    """Returns a digest of each field of the test rows, whatever the size of their batches."""
    split, plan = data.splits["test"], Plan(run.config.data.batch_size)
    if lightning_reads_loaders(run.config, data, run.model):
        # Its DataModule was set up under the run's own seed, which may have decided the split.
        split = session_of(run.model).open_data(run.config).splits("test", run.model)[0]
    digests: dict[int, Any] = {}
    for batch in split.batches(plan):
        inputs = dict(batch.inputs) if isinstance(batch.inputs, dict) else batch.inputs
        leaves = tree_leaves((inputs, batch.targets) if batch.original is None else batch.original)
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        for place, tensor in enumerate(tensors):
            content = tensor.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8)
            digests.setdefault(place, hashlib.sha256()).update(content.numpy().data)
    return [digest.digest() for digest in digests.values()]


def _refuse_training_file(run: Contestant, path: str) -> None:
    settings = run.config.data.model_dump(mode="json", exclude={"test"})
    for key, text in texts(settings).items():
        if is_present(Path(text)) and Path(path).resolve().is_relative_to(Path(text).resolve()):
            raise UserError(f"{run.name} read '{path}' in training, as data.{key}.")
