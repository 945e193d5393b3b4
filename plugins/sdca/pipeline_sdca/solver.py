"""Accelerated proximal SDCA, after Shalev-Shwartz and Zhang. It minimises

    the weighted mean of loss(w·x, y)  +  l2/2 |w|²  +  l1 |w|₁

by raising the dual, one row's variables at a time. The dual is a lower bound on the optimum.

A small l2 would make each row's step tiny. So a pass works on a stiffer problem, with
pull/2 |w - centre|² added, and the centre then follows the weights, with momentum.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import kernels
from .kernels import Floats
from .rows import Rows

LOSSES = {
    "logistic": kernels.LOGISTIC,
    "hinge": kernels.HINGE,
    "smoothed_hinge": kernels.SMOOTHED_HINGE,
    "squared": kernels.SQUARED,
}
STATE = ("weights", "objective", "_duals", "_sums", "_centre", "_streak")


class Solver:
    def __init__(self, rows: Rows, classes: int | None, loss: str, l2: float, l1: float) -> None:
        """`classes` is None for regression."""
        matrix, count = rows.matrix, len(rows.weights)
        self._loss, self._l2, self._l1 = LOSSES[loss], l2, l1
        # Unsigned indices spare numba a check for negative ones at each value.
        starts, columns = (
            part.astype(np.int32, copy=False).view(np.uint32)
            for part in (matrix.indptr, matrix.indices)
        )
        self._matrix = (starts, columns, matrix.data)
        self._shares = rows.weights / rows.weights.sum()
        if classes is None:
            self._targets = rows.targets.reshape(count, -1).astype(np.float64)
        elif classes == 2:
            self._targets = 2.0 * rows.targets.reshape(count, 1) - 1
        else:
            self._targets = (rows.targets[:, None] == np.arange(classes)).astype(np.float64)
            if loss == "logistic":
                self._loss = kernels.SOFTMAX
            else:
                self._targets = 2 * self._targets - 1  # Each class against the rest.
        # With this much extra l2, a typical row's step goes half of the way that its loss asks for.
        curvature = 0.25 if loss == "logistic" else 1.0
        squares = float(np.einsum("i,i", matrix.data, matrix.data, dtype=np.float64))
        self._strength = max(l2, curvature * squares / count**2)
        self._pull = self._strength - l2

        self.weights = np.zeros((self._targets.shape[1], matrix.shape[1]))
        """[scores, columns]."""
        self.objective, self.dual = math.inf, 0.0
        """The primal and dual objectives, between which the optimum lies."""
        self._duals = np.zeros_like(self._targets)
        """[rows, scores]. At the optimum, minus the slope of each row's loss."""
        self._sums = np.zeros_like(self.weights)
        """The sum of share * dual * row."""
        self._centre = np.zeros_like(self.weights)
        self._streak = 0
        """Passes in a row that have lowered the objective."""

    @property
    def gap(self) -> float:
        """The objective is within this fraction of the optimum."""
        return max(self.objective - self.dual, 0) / self.objective if self.objective else 0.0

    def ascend(self, order: NDArray[np.int64]) -> None:
        """One pass over the rows, in this order."""
        problem = (self._loss, self._matrix, self._targets)
        pulled, threshold = self._pull * self._centre, self._l1 / self._strength
        unshrunk = (self._sums + pulled) / self._strength
        weights, gains = _shrink(unshrunk, threshold), self._shares / self._strength
        kernels.ascend(*problem, gains, threshold, order, self._duals, unshrunk, weights)
        self._sums = unshrunk * self._strength - pulled

        loss, dual_loss = kernels.mean_losses(*problem, self._shares, self._duals, weights)
        penalty = self._l2 / 2 * np.square(weights).sum() + self._l1 * np.abs(weights).sum()
        objective = float(loss + penalty)
        self.dual = float(dual_loss - np.square(_shrink(self._sums, self._l1)).sum() / 2 / self._l2)

        # One pass solves the stiffer problem only roughly, so momentum restarts at a setback.
        self._streak = self._streak + 1 if objective < self.objective else 0
        root = math.sqrt(self._l2 / self._strength)
        momentum = min(self._streak / (self._streak + 2), (1 - root) / (1 + root))
        self._centre = weights + momentum * (weights - self.weights)
        self.weights, self.objective = weights, objective

    def state(self) -> dict[str, NDArray[Any]]:
        return {name: np.asarray(getattr(self, name)) for name in STATE}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        for name, value in state.items():
            setattr(self, name, value if value.ndim else value.item())


def _shrink(values: Floats, threshold: float) -> Floats:
    shrunk: Floats = values - values.clip(-threshold, threshold)
    return shrunk
