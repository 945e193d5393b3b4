"""Divides rows among the splits and the folds, and weights the training rows by class."""

import heapq
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipeline.components.data.folds import CrossValidated as CrossValidated
from pipeline.components.tasks import task_of
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import DataSpec, Schema

HELD_BACK = ("validation", "test")
RowNumbers = NDArray[np.int64]


def fractions(spec: DataSpec) -> dict[str, float]:
    """Returns the share of each split that is cut from the main data, and not read from a path."""
    shares = {name: getattr(spec, name) for name in HELD_BACK}
    return {name: share for name, share in shares.items() if not isinstance(share, str) and share}


def partition(
    rows: int,
    spec: DataSpec,
    classes: NDArray[Any] | None = None,
    groups: NDArray[Any] | None = None,
    times: NDArray[Any] | None = None,
) -> dict[str, RowNumbers]:
    """Returns each split's row numbers, in file order.

    Each split has the mix of `classes`, whole `groups`, and later `times` than the one before it.
    """
    splitter: _ByRow
    if times is not None:
        splitter = _ByTime(times, groups)
    elif groups is not None:
        splitter = _ByGroup(groups, classes, spec.split_seed)
    else:
        splitter = _ByRow(rows, classes, spec.split_seed)
    folds = spec.folds if isinstance(spec, CrossValidated) else None
    splits, rest = {}, splitter.order
    # The test rows come first, so that they stay the same when the validation split changes.
    for name, share in reversed(fractions(spec).items()):
        if len(rest) and not (folds and name == "validation"):
            splits[name], rest = splitter.cut(rest, max(1, round(rows * share)))
    if not len(rest):
        raise UserError(
            f"None of the {splitter.count:,} {splitter.units} is left for training. "
            f"Add {splitter.units}, or lower data.validation and data.test."
        )
    if isinstance(spec, CrossValidated) and folds:
        if spec.fold is None:
            raise UserError(
                f"data.folds={folds} makes {folds} runs. Add -m to train them all, "
                f"or pick one with data.fold=0 to {folds - 1}."
            )
        splits["validation"], rest = splitter.fold(rest, folds, spec.fold)
    splits["train"] = rest
    return {name: splitter.rows_of(units) for name, units in reversed(splits.items())}


class _ByRow:
    """Splits at random. A unit is what is never divided: here a row, and in subclasses a group."""

    units = "rows"

    def __init__(self, count: int, classes: NDArray[Any] | None, seed: int) -> None:
        self.count, self.classes = count, classes
        self.order = np.random.default_rng(seed).permutation(count)
        if classes is not None and count:
            self.order = _interleave(self.order, classes)

    def cut(self, order: RowNumbers, rows: int) -> tuple[RowNumbers, RowNumbers]:
        """Returns the units that hold about this many rows, and the other units."""
        return order[:rows], order[rows:]

    def fold(self, order: RowNumbers, folds: int, fold: int) -> tuple[RowNumbers, RowNumbers]:
        """Returns the units to validate on, and those to train on."""
        self._require(order, folds)
        if self.classes is not None:
            order = order[np.argsort(self.classes[order], kind="stable")]
        is_held = np.arange(len(order)) % folds == fold
        return order[is_held], order[~is_held]

    def rows_of(self, units: RowNumbers) -> RowNumbers:
        return np.sort(units)

    def _require(self, order: RowNumbers, count: int) -> None:
        if len(order) < count:
            raise UserError(
                f"data.folds: that many folds need {count} {self.units} outside the test split, "
                f"and there are {len(order)}. Lower data.folds."
            )


class _ByGroup(_ByRow):
    units = "groups"

    def __init__(self, groups: NDArray[Any], classes: NDArray[Any] | None, seed: int) -> None:
        _, self.unit_of, self.sizes = np.unique(groups, return_inverse=True, return_counts=True)
        if classes is not None:
            # A group counts as its rarest class, which is the one that a split might miss.
            _, codes, counts = np.unique(classes, return_inverse=True, return_counts=True)
            rarity = np.argsort(np.argsort(counts, kind="stable"))
            classes = np.full(len(self.sizes), len(counts))
            np.minimum.at(classes, self.unit_of, rarity[codes])
        super().__init__(len(self.sizes), classes, seed)

    def cut(self, order: RowNumbers, rows: int) -> tuple[RowNumbers, RowNumbers]:
        sizes = self.sizes[order]
        taken = np.zeros(len(order), bool)
        for index, size in enumerate(sizes.tolist()):
            if rows <= 0:
                break
            if size < 2 * rows:  # Taking it brings the split nearer to its size.
                taken[index], rows = True, rows - size
        taken[sizes.argmin()] |= not taken.any()
        return order[taken], order[~taken]

    def fold(self, order: RowNumbers, folds: int, fold: int) -> tuple[RowNumbers, RowNumbers]:
        """Gives each group, largest first, to the fold with the fewest rows of its class."""
        self._require(order, folds)
        classes = np.zeros(len(order)) if self.classes is None else self.classes[order]
        ranking = np.lexsort((-self.sizes[order], classes))
        order, classes = order[ranking], classes[ranking]
        loads, places = [(0, 0, index) for index in range(folds)], []
        for size, is_new in zip(self.sizes[order], np.diff(classes, prepend=-1), strict=True):
            if is_new:
                loads = sorted((0, total, index) for _, total, index in loads)
            in_class, total, index = loads[0]
            heapq.heapreplace(loads, (in_class + size, total + size, index))
            places.append(index)
        is_held = np.array(places) == fold
        return order[is_held], order[~is_held]

    def rows_of(self, units: RowNumbers) -> RowNumbers:
        return np.flatnonzero(np.isin(self.unit_of, units))


class _ByTime(_ByGroup):
    """Splits by time. Equal times stay together, and a group has the time of its last row."""

    def __init__(self, times: NDArray[Any], groups: NDArray[Any] | None) -> None:
        self.units = "different times" if groups is None else "groups"
        units = times if groups is None else groups
        _, self.unit_of, self.sizes = np.unique(units, return_inverse=True, return_counts=True)
        self.count = len(self.sizes)
        last = np.full(self.count, -np.inf)
        np.maximum.at(last, self.unit_of, times)
        self.order = np.argsort(last, kind="stable")

    def cut(self, order: RowNumbers, rows: int) -> tuple[RowNumbers, RowNumbers]:
        taken = 1 + np.abs(self.sizes[order[::-1]].cumsum() - rows).argmin()
        return order[-taken:], order[:-taken]

    def fold(self, order: RowNumbers, folds: int, fold: int) -> tuple[RowNumbers, RowNumbers]:
        """Cuts time into `folds + 1` periods. Fold n trains up to period n, and validates next."""
        self._require(order, folds + 1)
        for earlier in range(folds, fold, -1):
            # Each earlier stretch needs one time at least.
            held, _ = self.cut(order[earlier:], self.sizes[order].sum() // (earlier + 1))
            order = order[: -len(held)]
        return held, order


def _interleave(order: RowNumbers, classes: NDArray[Any]) -> RowNumbers:
    """Spreads each class evenly over the order, so that any stretch of it is stratified."""
    _, codes, counts = np.unique(classes[order], return_inverse=True, return_counts=True)
    by_class = np.argsort(codes, kind="stable")
    rank_in_class = np.empty(len(order))
    rank_in_class[by_class] = np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts)
    place = (rank_in_class + 0.5) / counts[codes]
    # One row of every class goes last, where training takes it.
    place[rank_in_class == counts[codes] - 1] = 1.0
    return order[np.argsort(place, kind="stable")]


def class_weights(
    setting: Literal["balanced"] | list[float], schema: Schema, totals: NDArray[Any]
) -> NDArray[np.float32]:
    """Returns a weight for each class, given the total weight of its training rows."""
    if setting == "balanced":
        share = totals.sum() / np.count_nonzero(totals)
        weights: NDArray[np.float64] = share / np.where(totals > 0, totals, 1)
        return weights.astype(np.float32)
    if len(setting) != len(schema.labels):
        labels = [str(label) for label in schema.labels]
        raise UserError(f"data.class_weights needs a weight for each of {labels}, in order.")
    return np.array(setting, np.float32)


def class_totals(
    schema: Schema, targets: NDArray[Any], row_weights: NDArray[np.float32] | None = None
) -> NDArray[Any]:
    """Returns the total weight of each class's rows."""
    if not task_of(schema).has_classes:
        raise UserError(f"data.class_weights needs classes, but the task is {schema.task}.")
    return np.bincount(targets, row_weights, minlength=schema.outputs)
