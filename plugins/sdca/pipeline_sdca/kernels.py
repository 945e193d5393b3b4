"""The loops over rows, which numba compiles on first use and keeps on disk.

Each step maximises the dual over one row's variables. `stiffness` is how far a unit change in
one of them moves the row's own score.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from numpy.typing import NDArray

LOGISTIC, HINGE, SMOOTHED_HINGE, SQUARED, SOFTMAX = range(5)
Floats = NDArray[np.float64]
Matrix = tuple[NDArray[np.uint32], NDArray[np.uint32], NDArray[Any]]
"""CSR: where each row starts, the columns, and the values."""
compiled = njit(cache=True, error_model="numpy")
# numba's stubs do not know that callers leave out the first argument.
untyped_intrinsic: Callable[[Any], Callable[..., None]] = intrinsic
AHEAD = 8
"""How many rows before its turn a row is fetched."""


@untyped_intrinsic
def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """Has the processor fetch `array.flat[index]` into its cache, without waiting for it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(start, [arguments[1]]), ir.IntType(8).as_pointer())
        flags = [ir.IntType(32)(flag) for flag in (0, 3, 1)]  # Read, keep cached, data cache.
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in (address, *flags)])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, *flags])

    return types.void(array, types.intp), emit


@compiled
def ascend(
    loss: int,
    matrix: Matrix,
    targets: Floats,
    gains: Floats,
    threshold: float,
    order: NDArray[np.int64],
    duals: Floats,
    sums: Floats,
    weights: Floats,
) -> None:
    """Updates the last three arguments in place. `sums` are the weights before l1 shrinks them."""
    starts, columns, values = matrix
    outputs = len(weights)
    scores, changes = np.empty(outputs), np.empty(outputs)
    for place, row in enumerate(order):
        if place + 2 * AHEAD < len(order):
            # In a shuffled order, waiting for memory would take most of the time.
            _prefetch(starts, order[place + 2 * AHEAD])
            soon = order[place + AHEAD]
            for at in (starts[soon], starts[soon + 1]):
                _prefetch(columns, at)
                _prefetch(values, at)
            _prefetch(gains, soon)
            _prefetch(targets, soon * outputs)
            _prefetch(duals, soon * outputs)
        if gains[row] == 0:
            continue
        first, end = starts[row], starts[row + 1]
        squares = 0.0
        for k in range(outputs):
            score = squares = 0.0
            for at in range(first, end):
                score += weights[k, columns[at]] * values[at]
                squares += values[at] * values[at]
            scores[k] = score
        stiffness = gains[row] * squares
        if loss == SOFTMAX:
            _softmax_step(scores, targets[row], duals[row], stiffness, changes)
        else:
            for k in range(outputs):
                changes[k] = _step(loss, scores[k], targets[row, k], duals[row, k], stiffness)
        for k in range(outputs):
            if changes[k] != 0:
                duals[row, k] += changes[k]
                gain = gains[row] * changes[k]
                for at in range(first, end):
                    total = sums[k, columns[at]] + gain * values[at]
                    sums[k, columns[at]] = total
                    weights[k, columns[at]] = total - min(max(total, -threshold), threshold)


@compiled
def _step(loss: int, score: float, target: float, dual: float, stiffness: float) -> float:
    """Returns the change in one dual variable. For classes, target * dual stays in [0, 1]."""
    if loss == SQUARED:
        return (target - score - dual) / (1 + stiffness)
    margin, old = target * score, target * dual
    if loss == LOGISTIC:
        new = _balance(-margin, old, stiffness)
    else:
        smoothing = 1.0 if loss == SMOOTHED_HINGE else 0.0
        new = min(max(old + (1 - margin - smoothing * old) / (stiffness + smoothing), 0.0), 1.0)
    return target * (new - old)


@compiled
def _balance(logit: float, old: float, stiffness: float) -> float:
    """The p for which p = sigmoid(logit - stiffness * (p - old)), by Newton's method.

    The equation is convex on one side of zero and concave on the other, so the method cannot
    cycle when it is held to the side that has the root.
    """
    side = 1.0 if logit > stiffness * (0.5 - old) else -1.0
    guess = logit
    while True:
        guess = side * max(side * guess, 0.0)
        p = 1 / (1 + math.exp(-guess))
        slope = p * (1 - p)
        error = guess + stiffness * (p - old) - logit
        step = error / (1 + stiffness * slope)
        if not (abs(error) > 0.05 and abs(step) > 1e-9):
            return p - slope * step
        guess -= step


@compiled
def _softmax_step(
    scores: Floats, targets: Floats, duals: Floats, stiffness: float, changes: Floats
) -> None:
    """targets - duals is a distribution. Each class in turn trades mass with the likeliest."""
    top = 0
    for k in range(len(scores)):
        changes[k] = 0.0
        if targets[k] - duals[k] > targets[top] - duals[top]:
            top = k
    for k in range(len(scores)):
        own = targets[k] - duals[k]
        mass = own + targets[top] - duals[top] - changes[top]
        if k != top and mass > 0:
            logit = scores[k] - scores[top] - stiffness * changes[top]
            changes[k] = own - mass * _balance(logit, own / mass, 2 * stiffness * mass)
            changes[top] -= changes[k]


@compiled
def mean_losses(
    loss: int, matrix: Matrix, targets: Floats, shares: Floats, duals: Floats, weights: Floats
) -> tuple[float, float]:
    """Returns the weighted means of the loss and of its counterpart in the dual."""
    starts, columns, values = matrix
    primal_mean = dual_mean = 0.0
    for row in range(len(targets)):
        primal = dual = 0.0
        normaliser = -math.inf
        for k in range(len(weights)):
            score = 0.0
            for at in range(starts[row], starts[row + 1]):
                score += weights[k, columns[at]] * values[at]
            target, variable = targets[row, k], duals[row, k]
            slack, amount = max(1 - target * score, 0.0), target * variable
            if loss == SOFTMAX:
                normaliser = _log_add(normaliser, score)
                primal -= target * score
                dual += _entropy(target - variable)
            elif loss == LOGISTIC:
                primal += _log_add(0.0, -target * score)
                dual += _entropy(amount) + _entropy(1 - amount)
            elif loss == HINGE:
                primal += slack
                dual += amount
            elif loss == SMOOTHED_HINGE:
                primal += slack - 0.5 if slack > 1 else slack * slack / 2
                dual += amount - variable * variable / 2
            else:
                primal += (score - target) ** 2 / 2
                dual += amount - variable * variable / 2
        primal_mean += shares[row] * (primal + normaliser if loss == SOFTMAX else primal)
        dual_mean += shares[row] * dual
    return primal_mean, dual_mean


@compiled
def _log_add(a: float, b: float) -> float:
    return max(a, b) + math.log1p(math.exp(-abs(a - b)))


@compiled
def _entropy(p: float) -> float:
    return -p * math.log(p) if p > 0 else 0.0
