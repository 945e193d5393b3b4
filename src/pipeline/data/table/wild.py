"""Names the cells that lie absurdly far from the rest of their column."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.table.cells import read_values
from pipeline.data.table.columns import WILD_RANGES, Column, list_override
from pipeline.data.table.formats import TableFile
from pipeline.data.table.notes import WILD
from pipeline.data.table.splits import SplitBuilder
from pipeline.data.table.targets import find_wild_targets
from pipeline.tasks import task_of

MOST_COLUMNS = 5
READ_AS = "Such a value is read as the nearer end of the others' range"


def wild_cells(built: SplitBuilder, train: pa.Table) -> list[str]:
    """A warning for each of the first columns that have any. Each costs a pass over the file."""
    lines = (_name_cell(built.source.file, *found) for found in _wild_columns(built, train))
    return list(filter(None, itertools.islice(lines, MOST_COLUMNS)))


def _wild_columns(built: SplitBuilder, train: pa.Table) -> Iterator[tuple[Column, int, str]]:
    source = built.source
    if task_of(built.schema).predicts_amounts:
        rows = train if source.whole is None else source.whole
        stored = [column for column in built.stored.wild_targets if column.name in source.names]
        found = [*find_wild_targets(rows, source.targets), *stored]
        for column in {column.name: column for column in found}.values():
            values = np.asarray(rows[column.name], np.float64)
            effect = f"{READ_AS} in training, and is scored as it is in a held-out row"
            yield column, int((column.tame(values) != values).sum()), effect
    for column in built.stored.columns:
        if count := sum(unusual[column.name, WILD] for unusual in built.unusual.values()):
            yield column, count, READ_AS


def _name_cell(file: TableFile, column: Column, count: int, effect: str) -> str | None:
    least, most = column.limits(WILD_RANGES)

    def is_wild(cells: pa.ChunkedArray) -> NDArray[np.bool_]:
        values = read_values(cells, column, file.notation)
        return (values < least) | (values > most)

    if not (found := file.find_cell(column.name, is_wild)):
        return None
    place, cell = found
    others = f" ({count - 1:,} more like it)" if count > 1 else ""
    return (
        f"{place}: column '{column.name}' holds {cell[:60]}, far from its other values{others}. "
        f"{effect}. If it is a mistake, correct it or set {list_override('data.missing', cell)}."
    )
