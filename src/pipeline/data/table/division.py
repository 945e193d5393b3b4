"""Decides which split each row of a table goes to."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.data.partition import Rows, partition
from pipeline.data.table import stream
from pipeline.data.table.cells import Distinct, Floats, timestamps
from pipeline.data.table.labelled import LabelledRows
from pipeline.data.table.targets import distinct_targets
from pipeline.tasks import infer_task, task_type


class Division:
    """Iterates over (split, rows), in one piece for each split unless the table streams."""

    def __init__(self, source: LabelledRows, task: str | None) -> None:
        """`task` is that of a schema which is reused."""
        self._source, spec = source, source.spec
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._splits: dict[str, Rows] | None = None
        if source.whole is None and not (spec.group or spec.time or spec.folds):
            self.train, targets = stream.survey(self, spec)
            self.targets = distinct_targets(targets, spec.targets)[0]
            self.task = task or infer_task(self.targets, spec.task)
            return
        # These need all rows at once, so even a streamed table keeps these columns in memory.
        keys = pa.concat_tables(map(self._keys, source.chunks()))
        self.targets, which = distinct_targets(keys, spec.targets)
        """The different targets of all rows."""
        self.task = task or infer_task(self.targets, spec.task)
        classes = which if task_type(self.task).has_classes and self.targets.ndim == 1 else None
        groups = _group_codes(keys[spec.group]) if spec.group else None
        times = keys.column(keys.num_columns - 1).to_numpy() if spec.time else None
        self._splits = partition(len(keys), spec, classes, groups, times)
        self._describe(self._splits, groups, times)
        self.train = (
            next(iter(self))[1] if source.whole is not None else stream.survey(self, spec)[0]
        )
        """The training rows, or a sample of them."""

    def __iter__(self) -> Iterator[tuple[str, pa.Table]]:
        if self._splits is None:
            yield from stream.assign(self._source.chunks(), self._source.spec)
            return
        first = 0
        for rows in self._source.chunks():
            for name, numbers in self._splits.items():
                start, end = np.searchsorted(numbers, [first, first + len(rows)])
                if end > start:
                    yield name, rows.take(numbers[start:end] - first)
            first += len(rows)

    def _keys(self, rows: pa.Table) -> pa.Table:
        """The targets, the group as text, and last the time as a number."""
        spec = self._source.spec
        keys = rows.select(spec.targets)
        if spec.group:
            distinct = Distinct.of(rows[spec.group], self._source.file.notation.missing)
            keys = keys.append_column(spec.group, distinct.categories().take(distinct.indices))
        times = self._source.times(rows)
        return keys if times is None else keys.append_column("", pa.array(times))

    def _describe(self, splits: dict[str, Rows], groups: Rows | None, times: Floats | None) -> None:
        spec, time = self._source.spec, self._source.time
        if spec.folds:
            self.notes.append(f"Validating on fold {spec.fold} of folds 0 to {spec.folds - 1}.")
        if groups is not None:
            counts = (f"{len(np.unique(groups[rows])):,} {name}" for name, rows in splits.items())
            self.notes.append(f"Groups by {spec.group}: {', '.join(counts)}.")
            if alone := int((groups < 0).sum()):
                self.notes.append(f"Each of the {alone:,} rows with no {spec.group} is a group.")
        held = {name: rows for name, rows in splits.items() if name != "train"}
        if time and times is not None and held:
            firsts = np.array([times[rows].min() for rows in held.values()])
            shown = [f"{first:.15g}" for first in firsts]
            if time.kind == "date":
                shown = [str(moment).removesuffix(" 00:00:00") for moment in timestamps(firsts)]
            starts = (f"{name} from {first}" for name, first in zip(held, shown, strict=True))
            self.notes.append(f"Split by {time.name}: {', '.join(starts)}.")
            if later := int((times[splits["train"]] > firsts.min()).sum()):
                self.warnings.append(
                    f"possible leak: the groups overlap in time, so {later:,} training rows are "
                    "later than a held-out row. For a split by time alone, leave data.group out."
                )


def _group_codes(cells: pa.ChunkedArray) -> NDArray[Any]:
    """A row with no group is one by itself, with a code below 0."""
    codes = pc.dictionary_encode(cells).combine_chunks().indices.to_numpy()
    return np.where(pc.equal(cells, ""), -1 - np.arange(len(codes)), codes)
