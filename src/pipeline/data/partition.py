"""Divides rows among the training, validation and test splits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import UserError
from pipeline.plugin.data import DataSpec

HELD_BACK = ("validation", "test")


def fractions(spec: DataSpec) -> dict[str, float]:
    """The splits that are cut from the main data, rather than read from a path."""
    shares = {name: getattr(spec, name) for name in HELD_BACK}
    return {name: share for name, share in shares.items() if not isinstance(share, str) and share}


def partition(
    rows: int, spec: DataSpec, classes: NDArray[Any] | None = None
) -> dict[str, NDArray[np.int64]]:
    """Each split's row numbers, in file order. With `classes`, each split has their mix."""
    order = np.random.default_rng(spec.split_seed).permutation(rows)
    if classes is not None and rows:
        order = _interleave(order, classes)
    splits = {}
    # The test rows come first, so that they stay the same when the validation share changes.
    for name, share in reversed(fractions(spec).items()):
        size = max(1, round(rows * share))
        splits[name], order = np.sort(order[:size]), order[size:]
    if not len(order):
        raise UserError(
            f"None of the {rows} rows is left for training. "
            "Add rows, or lower data.validation and data.test."
        )
    return {"train": np.sort(order), **dict(reversed(splits.items()))}


def _interleave(order: NDArray[np.int64], classes: NDArray[Any]) -> NDArray[np.int64]:
    """Spreads each class evenly over the order, so that any stretch of it is stratified."""
    _, codes, counts = np.unique(classes[order], return_inverse=True, return_counts=True)
    by_class = np.argsort(codes, kind="stable")
    rank_in_class = np.empty(len(order))
    rank_in_class[by_class] = np.arange(len(order)) - np.repeat(counts.cumsum() - counts, counts)
    place = (rank_in_class + 0.5) / counts[codes]
    # One row of every class goes last, where training takes it.
    place[rank_in_class == counts[codes] - 1] = 1.0
    return order[np.argsort(place, kind="stable")]
