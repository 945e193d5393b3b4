"""Decides which split each row of a table goes to."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.components.data.copies import (
    CHUNK_CELLS,
    SPLITS,
    Codes,
    Placement,
    RowKeys,
    as_codes,
    as_splits,
    keys_of_rows,
    target_part,
    text_numbers,
)
from pipeline.components.data.partition import RowNumbers, fractions, partition
from pipeline.components.data.table.cells import (
    DistinctCells,
    Floats,
    model_precision,
    read_values,
    row_categories,
    timestamps,
)
from pipeline.components.data.table.columns import Column
from pipeline.components.data.table.options import TableOptions
from pipeline.components.data.table.targets import LabelledRows, distinct_targets
from pipeline.components.tasks import MOST_CLASSES, infer_task, task_type
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import DataContext

FIT_ROWS = 200_000
FIT_CELLS = 2_000_000
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Division:
    """Each row's split. Iterating yields (split, rows), once a split unless the table streams."""

    def __init__(self, source: LabelledRows, task: str | None) -> None:
        """Divides the rows without regard to copies. `task` is that of a reused schema."""
        self._source, spec = source, source.spec
        self._groups: RowNumbers | None = None
        self._times: Floats | None = None
        if source.whole is None and not (spec.group or spec.time or spec.folds):
            codes: list[Codes] = []
            self.train, targets = _survey(_assign(source.chunks(), spec, codes), spec)
            self._codes = np.concatenate(codes)
            self.targets = distinct_targets(targets, spec.targets)[0]
            self.task = task or infer_task(self.targets, spec.task)
            return
        # These need all rows at once, so even a streamed table keeps these columns in memory.
        keys = pa.concat_tables(map(self._keys, source.chunks()))
        self.targets, which = distinct_targets(keys, spec.targets)
        """The different targets of all rows."""
        self.task = task or infer_task(self.targets, spec.task)
        self._groups = _group_codes(keys[spec.group]) if spec.group else None
        self._times = keys.column(keys.num_columns - 1).to_numpy() if spec.time else None
        classes = which if self._has_classes else None
        splits = partition(len(keys), spec, classes, self._groups, self._times)
        self._codes = as_codes(splits, len(keys))
        self.train = self._training_rows()
        """The training rows, or a sample of them."""

    def move_rows(self, columns: Sequence[Column], context: DataContext) -> bool:
        """Moves copies and a parent run's rows to their splits, and returns whether any moved.

        Rows are compared by `columns`, which are those that the model reads.
        """
        rows = row_keys(self._source, columns)
        classes = target_part(rows.keys) if self._has_classes else None
        self.placement = Placement(
            self._source.spec, context, rows, classes, self._groups, self._times
        )
        plain, self._codes = self._codes, self.placement.place(self._codes)
        if self._source.spec.folds or self._groups is not None or self._times is not None:
            self._describe()
        if np.array_equal(plain, self._codes):
            return False
        self.train = self._training_rows()
        return True

    def __iter__(self) -> Iterator[tuple[str, pa.Table]]:
        first = 0
        for rows in self._source.chunks():
            yield from _by_split(rows, self._codes[first : first + len(rows)])
            first += len(rows)

    @property
    def _has_classes(self) -> bool:
        return task_type(self.task).has_classes and self.targets.ndim == 1

    def _training_rows(self) -> pa.Table:
        if self._source.whole is not None:
            return next(iter(self))[1]
        return _survey(self, self._source.spec)[0]

    def _keys(self, rows: pa.Table) -> pa.Table:
        """Returns the targets, the group as text, and last the time as a number."""
        spec = self._source.spec
        keys = rows.select(spec.targets)
        if spec.group:
            groups = row_categories(rows[spec.group], self._source.file.notation.missing)
            keys = keys.append_column(spec.group, groups)
        times = self._source.times(rows)
        return keys if times is None else keys.append_column("", pa.array(times))

    def _describe(self) -> None:
        """Adds lines about the folds, the groups and the times to the placement's notes."""
        splits, groups, times = as_splits(self._codes), self._groups, self._times
        spec, time, notes = self._source.spec, self._source.time, self.placement.notes
        if spec.folds:
            notes.append(f"Validating on fold {spec.fold} of folds 0 to {spec.folds - 1}.")
        if groups is not None:
            counts = (f"{len(np.unique(groups[rows])):,} {name}" for name, rows in splits.items())
            notes.append(f"Groups by {spec.group}: {', '.join(counts)}.")
            if alone := int((groups < 0).sum()):
                notes.append(f"Each of the {alone:,} rows with no {spec.group} is a group.")
        held = {name: rows for name, rows in splits.items() if name != "train"}
        if time and times is not None and held:
            firsts = np.array([times[rows].min() for rows in held.values()])
            shown = [f"{first:.15g}" for first in firsts]
            if time.kind == "date":
                shown = [str(moment).removesuffix(" 00:00:00") for moment in timestamps(firsts)]
            starts = (f"{name} from {first}" for name, first in zip(held, shown, strict=True))
            notes.append(f"Split by {time.name}: {', '.join(starts)}.")
            if later := int((times[splits["train"]] > firsts.min()).sum()):
                self.placement.warnings.append(
                    f"possible leak: the groups overlap in time, so {later:,} training rows are "
                    "later than a held-out row. For a split by time alone, leave data.group out."
                )


def row_keys(source: LabelledRows, columns: Sequence[Column]) -> RowKeys:
    """Hashes each row's parsed values, so that a file's format and notation do not matter."""
    notation, step = source.file.notation, max(1, CHUNK_CELLS // len(columns))

    def text_cells(cells: pa.ChunkedArray, missing: Sequence[str]) -> Floats:
        distinct = DistinctCells.of(cells, missing)
        return text_numbers(distinct.categories().to_pylist())[distinct.indices]

    def input_cells(rows: pa.Table, column: Column) -> Floats:
        if column.is_scaled:
            return model_precision(column, read_values(rows[column.name], column, notation))
        return text_cells(rows[column.name], notation.missing)

    def target_cells(cells: pa.ChunkedArray) -> Floats:
        return text_cells(cells, ()) if cells.type == pa.string() else np.asarray(cells, np.float64)

    def chunks() -> Iterator[tuple[Floats, Floats]]:
        for chunk in source.chunks():
            for first in range(0, len(chunk), step):
                rows = chunk[first : first + step]
                inputs = [input_cells(rows, column) for column in columns]
                targets = [target_cells(rows[name]) for name in source.spec.targets]
                yield np.column_stack(inputs), np.column_stack(targets)

    return keys_of_rows(chunks, [column.kind == "category" for column in columns])


def _by_split(rows: pa.Table, codes: Codes) -> Iterator[tuple[str, pa.Table]]:
    return ((name, rows.take(numbers)) for name, numbers in as_splits(codes).items())


def row_groups(source: LabelledRows) -> NDArray[Any] | None:
    name, missing = source.spec.group, source.file.notation.missing
    if not name:
        return None
    names = [row_categories(rows[name], missing) for rows in source.chunks()]
    return _group_codes(pa.chunked_array(names))


def _group_codes(cells: pa.ChunkedArray) -> NDArray[Any]:
    """Numbers the groups. A row with no group gets a negative code of its own."""
    codes = pc.dictionary_encode(cells).combine_chunks().indices.to_numpy()
    return np.where(pc.equal(cells, ""), -1 - np.arange(len(codes)), codes)


def _assign(
    chunks: Iterable[pa.Table], spec: TableOptions, assigned: list[Codes]
) -> Iterator[tuple[str, pa.Table]]:
    """Divides each chunk among the splits, stratified by target, and adds those to `assigned`."""
    shares = dict(reversed(fractions(spec).items()))
    codes = np.array([SPLITS.index(name) for name in [*shares, "train"]], np.int8)
    bounds = np.cumsum(list(shares.values()))
    random = np.random.default_rng(spec.split_seed)
    for rows in chunks:
        _, classes = distinct_targets(rows, spec.targets[:1])
        by_class = np.lexsort((random.random(len(rows)), classes))
        # Any stretch of this sequence covers 0 to 1 evenly.
        places = np.empty(len(rows))
        places[by_class] = (random.random() + GOLDEN_RATIO * np.arange(len(rows))) % 1
        assigned.append(codes[np.searchsorted(bounds, places, "right")])
        yield from reversed(list(_by_split(rows, assigned[-1])))


def _survey(parts: Iterable[tuple[str, pa.Table]], spec: TableOptions) -> tuple[pa.Table, pa.Table]:
    """Returns a uniform sample of the training rows, in order, and all rows' distinct targets."""
    random = np.random.default_rng([spec.split_seed, 1])
    held: list[pa.Table] = []
    targets: list[pa.Table] = []
    keys, threshold = np.empty(0), 1.0
    for name, rows in parts:
        if not targets or len(targets[0]) <= MOST_CLASSES:
            seen = pa.concat_tables([*targets, rows.select(spec.targets)])
            targets = [seen.group_by(spec.targets, use_threads=False).aggregate([])]
        if name == "train":
            # Each row draws a key, and those below a falling threshold stay.
            drawn = random.random(len(rows))
            held.append(rows.filter(drawn < threshold))
            keys = np.append(keys, drawn[drawn < threshold])
            if len(keys) > min(FIT_ROWS, max(2000, FIT_CELLS // rows.num_columns)):
                threshold *= 0.7
                held = [pa.concat_tables(held).filter(keys < threshold).combine_chunks()]
                keys = keys[keys < threshold]
    if not held:
        raise UserError("No row is left for training. Lower data.validation and data.test.")
    return pa.concat_tables(held), targets[0]
