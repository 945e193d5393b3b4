"""The rows of a file that have a target, a usable weight and, where one is needed, a time."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from pipeline.data.table.cells import Floats, read_values
from pipeline.data.table.columns import Column
from pipeline.data.table.formats import TableFile
from pipeline.data.table.infer import infer_column
from pipeline.data.table.specs import TableData
from pipeline.data.table.targets import Target
from pipeline.errors import UserError
from pipeline.plugin.schema import Schema

# Past either limit a table streams, which changes its split. So that a resumed run decides the
# same, neither depends on the machine or on which columns are read.
MEMORY_CELLS = 10_000_000
MEMORY_FILE_BYTES = 2**28
MOST_SOUGHT_LABELS = 1000
LABEL_SAMPLE_ROWS = 1_000_000


class LabelledRows:
    """Raw feature columns, with the targets and the weight read."""

    def __init__(
        self, spec: TableData, file: TableFile, features: Sequence[str], known: Schema | None
    ) -> None:
        """With `known`, the target is read as that schema's labels are."""
        self.spec, self.file = spec, file
        roles = filter(None, [*spec.targets, spec.weight, spec.group, spec.time])
        self.names = list(dict.fromkeys([*features, *roles]))
        self.skipped: Counter[str] = Counter()
        self.count = 0
        head, is_whole = self._head()
        self.targets = [
            Target(
                n,
                head[n] if is_whole or known else self._labels(head[n], n),
                spec,
                file.notation,
                known,
            )
            for n in spec.targets
        ]
        self.time = self._time_column(spec.time, head[spec.time]) if spec.time else None
        self.whole = next(self._usable([head])) if is_whole else None
        """All the rows, or None if they have to stream."""
        if self.whole is not None:
            self._check_count()

    def chunks(self) -> Iterator[pa.Table]:
        """A pass over the rows."""
        if self.whole is not None:
            yield self.whole
            return
        yield from filter(len, self._usable(self.file.chunks(self.names)))
        self._check_count()

    def times(self, rows: pa.Table) -> Floats | None:
        if self.time is None:
            return None
        return read_values(rows[self.time.name], self.time, self.file.notation)

    def _head(self) -> tuple[pa.Table, bool]:
        large = sum(path.stat().st_size for path in self.file.paths) > MEMORY_FILE_BYTES
        held, cells = [], 0
        for chunk in self.file.chunks(self.names):
            held.append(chunk)
            cells += len(chunk) * len(self.file.raw_names)
            if self.spec.stream or (self.spec.stream is None and (large or cells > MEMORY_CELLS)):
                return pa.concat_tables(held), False
        if not held:
            raise UserError(f"'{self.file.path}' has a header but no rows.")
        return pa.concat_tables(held), True

    def _labels(self, head: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
        """Each of a streamed file's labels, since a sorted one's first rows show only a few."""
        is_text = head.type in (pa.string(), pa.large_string())
        if not is_text or len(head.unique()) > MOST_SOUGHT_LABELS:
            return head
        counts: Counter[str | None] = Counter()
        for rows in self.file.chunks([name]):
            counts.update({v["values"]: v["counts"] for v in rows[name].value_counts().to_pylist()})
            if len(counts) > MOST_SOUGHT_LABELS:
                break
        # In their true shares, which tell a few stray cells among numbers from labels of text.
        scale = min(1, LABEL_SAMPLE_ROWS / counts.total())
        repeats = [math.ceil(count * scale) for count in counts.values()]
        labels = pa.array(list(counts), head.type)
        return pa.chunked_array([labels.take(np.repeat(np.arange(len(labels)), repeats))])

    def _time_column(self, name: str, cells: pa.ChunkedArray) -> Column:
        chosen = self.spec.chosen_kinds().get(name)
        chosen = chosen if chosen in ("number", "date") else None
        if (column := infer_column(name, cells, self.file.notation, chosen)).is_scaled:
            return column
        raise UserError(
            f"data.time: '{name}' holds neither dates nor numbers, but cells such as "
            f"{cells.drop_null()[0].as_py()!r}. If those are dates, describe them in "
            "data.date_format, such as %Y-%m."
        )

    def _usable(self, chunks: Iterable[pa.Table]) -> Iterator[pa.Table]:
        self.skipped.clear()
        self.count = 0
        for rows in chunks:
            has_targets = np.ones(len(rows), bool)
            for target in self.targets:
                cells = target.read(rows[target.column.name])
                has_targets &= np.asarray(cells.is_valid())
                rows = _replace(rows, target.column.name, cells)
            lacks = "with no target" if len(self.targets) == 1 else "with a target missing"
            needs = {lacks: has_targets}
            if (times := self.times(rows)) is not None:
                needs["with no time"] = ~np.isnan(times)
            if name := self.spec.weight:
                column = Column(name=name, kind="number", lenient=name in self.spec.chosen_kinds())
                values = read_values(rows[name], column, self.file.notation)
                weights = np.where(values < np.finfo(np.float32).max, values.clip(0), 0)
                weights = weights.astype(np.float32)
                needs["whose weight is not positive and finite"] = weights > 0
                rows = _replace(rows, name, pa.array(weights))
            keep = np.ones(len(rows), bool)
            for why, is_met in needs.items():
                self.skipped[why] += int((keep & ~is_met).sum())
                keep &= is_met
            self.count += int(keep.sum())
            yield rows if keep.all() else rows.filter(keep)

    def _check_count(self) -> None:
        if not self.count:
            raise UserError(f"No row of '{self.file.path}' is left. {' '.join(self.notes())}")

    def notes(self) -> list[str]:
        notes = [
            f"Skipped {count:,} {'row' if count == 1 else 'rows'} of {self.file.path.name} {why}."
            for why, count in self.skipped.items()
            if count
        ]
        if len(paths := self.file.paths) > 1:
            names = f"{paths[0].name} to {paths[-1].name}"
            notes.insert(0, f"Read {len(paths):,} files as one table: {names}.")
        return notes


def _replace(rows: pa.Table, name: str, cells: pa.Array) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), name, cells)
