"""Corrects a plain split, so that no held-out row is one that the model has trained on.

Copies of a row share a split. After a warm start, rows keep the split that they had before.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.data.partition import RowNumbers, fractions, partition
from pipeline.data.row_keys import Keys, RowKeys, input_part, repeating_rows
from pipeline.errors import UserError
from pipeline.plugin.data import DataContext, DataSpec, RowSplits

Codes = NDArray[np.int8]
"""Each row's split, as its place in SPLITS."""
SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST, NO_SPLIT = range(4)
FEW_COPIES = 0.02
"""Up to this share of the rows, copies are moved, and all other rows keep their plain split."""
SHARED_BY_CHANCE = 0.01


def as_codes(splits: Mapping[str, RowNumbers], rows: int) -> Codes:
    codes = np.full(rows, NO_SPLIT, np.int8)
    for name, numbers in splits.items():
        codes[numbers] = SPLITS.index(name)
    return codes


def as_splits(codes: Codes) -> dict[str, RowNumbers]:
    numbers = {name: np.flatnonzero(codes == code) for code, name in enumerate(SPLITS)}
    return {name: rows for name, rows in numbers.items() if len(rows)}


@dataclass
class Placement:
    """The arguments are those of `partition`, and each row's key."""

    spec: DataSpec
    context: DataContext
    rows: RowKeys
    classes: NDArray[Any] | None = None
    groups: NDArray[Any] | None = None
    times: NDArray[Any] | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def place(self, plain: Codes | None = None) -> RowSplits:
        """`plain` is the split that takes no notice of copies or of a parent."""
        count = len(self.rows.keys)
        if plain is None:
            plain = as_codes(partition(count, self.spec, self.classes), count)
        if self.context.split_version < 2 or (plain == TRAIN).all():
            return RowSplits(self.rows.keys, plain)
        # Rows with the same time are together already, and at another time a row is a new event.
        copies = _copy_sets(self.rows) if self.times is None else None
        codes, units = plain, self.groups
        if copies is not None and self.groups is None:
            codes, units = self._with_copies_together(plain, copies), copies
        if self.context.inherited is not None:
            codes = self._with_earlier_splits(codes, units, self.context.inherited)
        if copies is not None and self.groups is not None:
            codes = self._without_held_out_copies(codes, copies)
        self._check_lost_splits(plain, codes)
        return RowSplits(self.rows.keys, codes, has_moved=not np.array_equal(plain, codes))

    def check_given_split(self, name: str, given: RowKeys, own: RowSplits | None = None) -> None:
        """A split that the user gave whole is scored as it is, so a leak can only be named."""
        records = [record for record in (own, self.context.inherited) if record is not None]
        if not records:
            return
        trained = np.concatenate([record.keys[record.splits == TRAIN] for record in records])
        inputs = input_part(given.keys)
        is_common = np.isin(inputs, input_part(self.rows.keys[self.rows.is_common]))
        is_seen = np.isin(inputs, input_part(trained)) & ~(given.is_common | is_common)
        if is_seen.mean() > SHARED_BY_CHANCE:
            self.warnings.append(
                f"possible leak: the model trains, or has trained, on {is_seen.sum():,} of the "
                f"{len(inputs):,} rows given as the {name} split. Remove them there."
            )

    @property
    def _has_folds(self) -> bool:
        return bool(getattr(self.spec, "folds", None))

    def _with_copies_together(self, plain: Codes, copies: RowNumbers) -> Codes:
        later = np.flatnonzero(copies != np.arange(len(copies)))
        repeats = len(later)
        verb = "row repeats" if repeats == 1 else "rows repeat"
        self.notes.append(f"{repeats:,} {verb} an earlier one. Copies share a split.")
        if repeats > FEW_COPIES * len(copies):
            return as_codes(partition(len(copies), self.spec, self.classes, copies), len(copies))
        # Training comes first, so that it loses no class. With folds, each set is validated once.
        codes, rows = plain.copy(), np.union1d(later, copies[later])
        ranks = plain[rows] == TEST if self._has_folds else plain[rows]
        codes[rows] = _follow_leaders(plain[rows], copies[rows], ranks)
        return codes

    def _with_earlier_splits(
        self, codes: Codes, units: NDArray[Any] | None, inherited: RowSplits
    ) -> Codes:
        earlier = _earlier_splits(self.rows, inherited)
        is_fixed = earlier == TRAIN
        if self.times is None:
            is_fixed |= self._stays_held_out(codes, earlier)
        else:
            is_fixed &= ~self.rows.is_common  # An equal row at a later time is a new one.
            if self.groups is None and is_fixed.any():
                is_fixed = self.times <= self.times[is_fixed].max()
            earlier[is_fixed] = TRAIN
        placed = np.where(is_fixed, earlier, codes)
        if units is not None:
            placed = _follow_leaders(placed, units, np.where(is_fixed, earlier, NO_SPLIT))
        if (placed != codes).any():
            self.notes.append(
                f"{(earlier == TRAIN).sum():,} rows stay in training, because the weights of "
                "model.init_from were trained on them."
            )
        return placed

    def _stays_held_out(self, codes: Codes, earlier: Codes) -> NDArray[np.bool_]:
        """Rows that were held out keep their split, or the held-out splits would shrink."""
        names = fractions(self.spec).keys() - ({"validation"} if self._has_folds else set())
        stays = np.isin(earlier, [SPLITS.index(name) for name in names])
        left_to_train = (earlier == TRAIN) | ((codes == TRAIN) & ~stays)
        # Data that consists mostly of such rows was chosen in order to train on them.
        leaves_enough = 2 * left_to_train.sum() >= (codes == TRAIN).sum()
        return stays if leaves_enough else np.zeros_like(stays)

    def _without_held_out_copies(self, codes: Codes, copies: RowNumbers) -> Codes:
        """Copies cannot follow each other without dividing their groups."""
        is_stray = codes != _follow_leaders(codes, copies, codes)
        if is_stray.any():
            self.notes.append(
                f"Left out {is_stray.sum():,} held-out row(s) that repeat a row of another group "
                "in another split."
            )
        return np.where(is_stray, np.int8(NO_SPLIT), codes)

    def _check_lost_splits(self, plain: Codes, codes: Codes) -> None:
        for code in (VALIDATION, TEST):
            if (codes == code).any() or not (plain == code).any():
                continue
            problem = (
                f"no row is left for the {SPLITS[code]} split, because each is one that the model "
                "trains on, or that model.init_from has trained on."
            )
            if self._has_folds and code == VALIDATION:
                raise UserError(
                    f"data.fold: {problem} Validate on the fold that the earlier run validated "
                    "on, or leave data.folds out."
                )
            self.warnings.append(f"{problem} Add new rows, or name a file in data.{SPLITS[code]}.")


def with_ancestors(own: RowSplits, inherited: RowSplits | None) -> RowSplits:
    """A run's rows, and those of its ancestors that say more than its own do."""
    if inherited is None:
        return own
    inputs, theirs = input_part(own.keys), input_part(inherited.keys)
    known = np.where(
        inherited.splits == TRAIN,
        np.isin(theirs, inputs[own.splits == TRAIN]),
        np.isin(theirs, inputs),
    )
    return RowSplits(
        np.append(own.keys, inherited.keys[~known]), np.append(own.splits, inherited.splits[~known])
    )


def _copy_sets(rows: RowKeys) -> RowNumbers | None:
    """For each row, the number of its first copy, or its own. None if there are no copies."""
    copied = repeating_rows(rows.keys)
    copied = copied[~rows.is_common[copied]]
    if not len(copied):
        return None
    _, first, sets = np.unique(
        input_part(rows.keys[copied]), return_index=True, return_inverse=True
    )
    originals = np.arange(len(rows.keys))
    originals[copied] = copied[first][sets]
    return originals


def _follow_leaders(codes: Codes, units: NDArray[Any], ranks: NDArray[Any]) -> Codes:
    """Gives the rows of each unit the split of its first row of the lowest rank."""
    order = np.argsort(ranks, kind="stable")
    different, first = np.unique(units[order], return_index=True)
    return codes[order[first]][np.searchsorted(different, units)]


def _earlier_splits(rows: RowKeys, inherited: RowSplits) -> Codes:
    """Training prevails where a row was in several splits, and a new row has NO_SPLIT."""
    earlier = np.full(len(rows.keys), NO_SPLIT, np.int8)
    inputs, theirs = input_part(rows.keys), input_part(inherited.keys)
    for code in (TEST, VALIDATION, TRAIN):
        earlier[np.isin(inputs, theirs[inherited.splits == code])] = code
    earlier[rows.is_common] = _matched_in_turn(rows.keys[rows.is_common], inherited)
    return earlier


def _matched_in_turn(keys: Keys, inherited: RowSplits) -> Codes:
    """Equal rows that are no copies count one by one: the third takes the third's earlier split."""
    order, their_order = np.argsort(keys, kind="stable"), np.argsort(inherited.keys, kind="stable")
    ours, theirs = keys[order], inherited.keys[their_order]
    turns = np.arange(len(ours)) - np.searchsorted(ours, ours)
    places = np.searchsorted(theirs, ours) + turns
    is_matched = places < np.searchsorted(theirs, ours, "right")
    earlier = np.full(len(keys), NO_SPLIT, np.int8)
    earlier[order[is_matched]] = inherited.splits[their_order[places[is_matched]]]
    return earlier
