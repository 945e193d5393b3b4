"""Proximal SDCA (Shalev-Shwartz and Zhang, 2013 and 2016). It minimises

    the weighted mean of loss(w·x, y)  +  l2/2 |w|²  +  l1 |w|₁

by raising the dual, one row's variables at a time. The dual is a lower bound on the optimum.
"""

import numpy as np
from numpy.typing import NDArray

from . import kernels
from .rows import Rows

LOSSES = {
    "logistic": kernels.LOGISTIC,
    "hinge": kernels.HINGE,
    "smoothed_hinge": kernels.SMOOTHED_HINGE,
    "squared": kernels.SQUARED,
}


class Solver:
    def __init__(self, rows: Rows, classes: int | None, loss: str, l2: float, l1: float) -> None:
        """`classes` is None for regression."""
        matrix, count = rows.matrix, len(rows.weights)
        self._loss, self._l2, self._l1 = LOSSES[loss], l2, l1
        # Unsigned, which spares numba a check for negative indices at each value.
        self._matrix = (matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32), matrix.data)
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
        self.duals = np.zeros_like(self._targets)
        """[rows, scores]. At the optimum, minus the slope of each row's loss."""
        self.sums = np.zeros((self._targets.shape[1], matrix.shape[1]))
        """The sum of share * dual * row / l2: the weights before l1 shrinks them."""

    @property
    def weights(self) -> NDArray[np.float64]:
        """[scores, columns]."""
        threshold = self._l1 / self._l2
        return self.sums - self.sums.clip(-threshold, threshold)

    def ascend(self, order: NDArray[np.int64]) -> None:
        """One pass over the rows, in this order."""
        problem = (self._loss, self._matrix, self._targets, self._shares / self._l2)
        kernels.ascend(*problem, self._l1 / self._l2, order, self.duals, self.sums, self.weights)

    def bounds(self) -> tuple[float, float]:
        """The objective and its dual. The optimum lies between them."""
        weights = self.weights
        loss, dual_loss = kernels.mean_losses(
            self._loss, self._matrix, self._targets, self._shares, self.duals, weights
        )
        ridge = self._l2 / 2 * float(np.square(weights).sum())
        return loss + ridge + self._l1 * float(np.abs(weights).sum()), dual_loss - ridge
