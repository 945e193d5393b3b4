"""Looks for leaks, which make held-out scores better than the model deserves."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.components.data.copies import mix
from pipeline.components.data.table.cells import DistinctCells, matches, read_values, row_categories
from pipeline.components.data.table.columns import Column, Notation, key_override, list_override
from pipeline.components.data.table.fit import ID_NAME
from pipeline.components.data.table.options import TableOptions

SAMPLE_ROWS = 4000
SAMPLE_CELLS = 1_000_000
MIN_HELD_ROWS = 15
MIN_IDS = 10
ERROR_LEFT = 0.05
"""A column gives the target away if it leaves this little of the constant answer's error."""
IDS_SHARED = 0.1
ROWS_SHARED = 0.02
MIN_UNUSUAL_ROWS = 40
MOST_WARNINGS = 5
_ENTITY = re.compile(
    r"(?i)(customer|client|user|patient|subject|participant|person|student|employee|account"
    r"|member|household|session|device|speaker|author|email)([\W_]?(name|no|nr|number|code|key))?"
)
_CODE = r"^[\pL#]*[-_ ]?\d{2,}\pL*$|^[0-9a-fA-F-]{8,}$|\S@\S"
Codes = NDArray[np.int64]


@dataclass(frozen=True)
class SplitRows:
    """The raw cells of a split, or of a part of one."""

    cells: pa.Table
    notation: Notation
    targets: NDArray[Any]
    """They are encoded, as in a batch."""


def find_leaks(
    spec: TableOptions, columns: Sequence[Column], train: SplitRows, held: list[SplitRows]
) -> list[str]:
    """Returns a warning for each likely leak. `held` has the validation and test rows."""
    if not held:
        return []
    pool = _AllRows(train, held)
    warnings = []
    share = pool.share_seen(spec.group) if spec.group else 0
    if share:
        warnings.append(
            f"{share:.0%} of the held-out rows have a '{spec.group}' that training has too. "
            "data.group cannot divide rows that come in separate files: give them as one"
        )
    # A user who sets a group, a time or a column's kind has decided what may repeat.
    names = [] if spec.group or spec.time else train.cells.column_names
    settled = {*spec.targets, spec.weight, *spec.chosen_kinds()}
    ids = [name for name in names if name not in settled and _is_like_an_id(name, train)]
    shares = {name: pool.share_seen(name) for name in ids}
    repeated = {name: share for name, share in shares.items() if share >= IDS_SHARED}
    for name, share in repeated.items():
        warnings.append(
            f"'{name}' looks like an ID, and {share:.0%} of the held-out rows have one that "
            "training has too. If the model must work on new ones, set "
            f"{key_override('data.group', name)}"
        )
    values = {column.name: pool.values(column) for column in columns}
    suspects = [column for column in columns if column.kind != "text" and len(columns) > 1]
    for column in suspects:
        score = None if column.name in repeated else pool.lookup_score(column, values, spec.targets)
        if score:
            exclude = list_override("data.exclude", column.name)
            fix = f"If it is not known at prediction time, set {exclude}"
            if len(column.values) >= 2 * MIN_IDS and not spec.group:
                fix += (
                    f"; if it names who a row is about, {key_override('data.group', column.name)}"
                )
            warnings.append(f"'{column.name}' alone nearly gives the target ({score}). {fix}")
    if copies := pool.copied_rows(list(values.values())):
        warnings.append(
            f"{copies:,} of {len(pool.targets) - pool.first_held:,} held-out rows repeat a "
            "training row. Remove the copies, or keep them together with data.group=COLUMN"
        )
    return [f"possible leak: {warning}." for warning in warnings[:MOST_WARNINGS]]


def _is_like_an_id(name: str, train: SplitRows) -> bool:
    cells = train.cells[name][:SAMPLE_ROWS]
    is_text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
    is_named = bool(ID_NAME.search(name) or _ENTITY.fullmatch(name))
    if is_named and (
        is_text or pa.types.is_primitive(cells.type) or pa.types.is_dictionary(cells.type)
    ):
        return len(pc.unique(cells)) >= MIN_IDS
    if not is_text or not any(map(str.isalpha, "".join(cells[:20].drop_null().to_pylist()))):
        return False
    text = DistinctCells.of(cells, train.notation.missing).text
    return len(text) >= 2 * MIN_IDS and matches(text, _CODE).mean() > 0.9


class _AllRows:
    """The training rows, followed by the held-out ones."""

    def __init__(self, train: SplitRows, held: list[SplitRows]) -> None:
        self.parts, self.first_held = [train, *held], len(train.targets)
        self.targets = np.concatenate([part.targets for part in self.parts])

    def values(self, column: Column) -> NDArray[Any]:
        if not column.is_scaled:
            return _codes(self.parts, column.name)
        values = [
            read_values(part.cells[column.name], column, part.notation) for part in self.parts
        ]
        # That a value is missing may be what gives the target away.
        return np.nan_to_num(np.concatenate(values), nan=-1e300)

    def share_seen(self, name: str) -> float:
        """Returns the share of held-out rows whose value in this column is in training too."""
        codes = _codes([part for part in self.parts if name in part.cells.column_names], name)
        train, held = np.split(codes, [self.first_held])
        return float((np.isin(held, train) & (held >= 0)).mean()) if len(held) else 0.0

    def lookup_score(
        self, column: Column, values: dict[str, NDArray[Any]], names: list[str]
    ) -> str | None:
        """Returns the score of a look-up table on this one column, if it is nearly perfect."""
        size = min(SAMPLE_ROWS, max(200, SAMPLE_CELLS // len(values)))
        train, held = (
            np.linspace(first, end - 1, min(size, end - first)).astype(int)
            for first, end in ((0, self.first_held), (self.first_held, len(self.targets)))
        )
        # A plugin's task may have targets that are neither classes nor columns of numbers.
        is_known = (self.targets.dtype.kind, self.targets.ndim) in (("i", 1), ("f", 2))
        if len(held) < MIN_HELD_ROWS or not is_known:
            return None
        cells, targets = values[column.name], self.targets[held]
        known, which = np.unique(cells[train], return_inverse=True)
        nearest = np.searchsorted(known[:-1] / 2 + known[1:] / 2, cells[held])
        answers = _best_answers(which, self.targets[train])[nearest]
        constant = _best_answers(which * 0, self.targets[train])
        if not column.is_scaled:
            answers[known[nearest] != cells[held]] = constant
        if targets.dtype.kind == "i":
            wrong, expected = (answers != targets).sum(), (constant != targets).sum()
            is_leak = expected >= 5 and wrong <= ERROR_LEFT * expected
            return f"accuracy {1 - wrong / len(held):.3f}" if is_leak else None
        spread = targets.var(0, dtype=np.float64)
        error = np.square(answers - targets).mean(0)
        left = np.divide(error, spread, out=np.ones_like(error), where=spread > 0)
        score = f"r2 {1 - left.min():.3f}" + f" on '{names[left.argmin()]}'" * (len(names) > 1)
        return score if left.min() <= ERROR_LEFT else None

    def copied_rows(self, columns: list[NDArray[Any]]) -> int:
        """Counts the held-out rows that are in training too, or returns 0 if chance explains them.

        Where columns have few values, common rows repeat by chance. Only copying repeats the
        unusual ones, so those decide.
        """
        codes = [_numbered(values) for values in columns]
        keys = np.zeros(len(self.targets), np.uint64)
        for column in [*codes, *map(_numbered, self.targets.reshape(len(keys), -1).T)]:
            keys = mix(keys ^ column.astype(np.uint64)) + np.uint64(1)
        train, held = np.split(_numbered(keys), [self.first_held])
        is_copy = held <= train.max()
        # A row's own copies must not make its values look common.
        copies = np.bincount(np.append(train, held))[held] - 1
        surprise = sum(
            -np.log((np.bincount(column)[column[self.first_held :]] - copies) / len(keys))
            for column in codes
        )
        least = np.sort(surprise)[-max(MIN_UNUSUAL_ROWS, len(held) // 10) :][0] - 1e-9
        unusual = surprise >= max(least, np.log(100 * len(train)))
        by_chance = ROWS_SHARED * unusual.sum()
        is_leak = is_copy[unusual].sum() >= max(2, by_chance + 2 * np.sqrt(by_chance))
        return int(is_copy.sum()) if is_leak else 0


def _numbered(values: NDArray[Any]) -> Codes:
    """Numbers the distinct values from 0, in the order in which they first appear."""
    return np.asarray(pc.dictionary_encode(pa.array(values)).indices)


def _codes(parts: list[SplitRows], name: str) -> Codes:
    """Returns a code for each row's cell, the same in all parts, and -1 for a gap."""
    text = pa.concat_arrays([row_categories(p.cells[name], p.notation.missing) for p in parts])
    return np.where(pc.equal(text, ""), -1, pc.dictionary_encode(text).indices)


def _best_answers(which: Codes, targets: NDArray[Any]) -> NDArray[Any]:
    """Returns the most frequent class, or the mean target, for each value of `which`."""
    if targets.dtype.kind != "i":
        sums = np.stack([np.bincount(which, column) for column in targets.T], axis=1)
        return np.asarray(sums / np.bincount(which)[:, None])
    classes = targets.max() + 1
    pairs, counts = np.unique(which * classes + targets, return_counts=True)
    pairs = pairs[np.lexsort((counts, pairs // classes))]
    return np.asarray(pairs[np.diff(pairs // classes, append=-1) != 0] % classes)
