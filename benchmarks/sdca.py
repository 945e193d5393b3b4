"""Times trainer=sdca beside scikit-learn's solvers, at equal precision.

    python benchmarks/sdca.py adult.csv [--target income] [--rows N] [--repeats 5]

Every side gets the same encoded training rows and minimises the same objective, at C=1.
SDCA runs until its duality gap proves it within 1e-4 of the optimum, as it does by default.
Each scikit-learn solver gets the loosest `tol`, in half decades, that happens to end that near.
Only the solve is timed: not the imports, numba's compilation or the reading of the file.
"""

import argparse
import functools
import itertools
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from pipeline_sdca.rows import Rows, read_rows
from pipeline_sdca.solver import Solver
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.svm import LinearSVC

from pipeline import DataContext
from pipeline.components.data.table.specs import TableData

PRECISION = 1e-4
TOLERANCES = 10 ** -np.arange(0, 8.5, 0.5)
LOSSES: dict[str, Callable[[Any], Any]] = {
    "logistic": lambda margins: np.logaddexp(0, -margins),
    "hinge": lambda margins: np.maximum(1 - margins, 0),
    "squared": lambda margins: (1 - margins) ** 2 / 2,
}
RIVALS = {
    "logistic": {
        name: functools.partial(LogisticRegression, solver=name)
        for name in ("lbfgs", "liblinear", "newton-cholesky")
    },
    "hinge": {"LinearSVC": functools.partial(LinearSVC, loss="hinge")},
    "squared": {
        name: functools.partial(RidgeClassifier, solver=name) for name in ("sparse_cg", "cholesky")
    },
}


def sdca(rows: Rows, loss: str, gap: float = PRECISION) -> tuple[Solver, int]:
    count = len(rows.weights)
    solver = Solver(rows, 2, loss, 1 / count, 0.0)
    for epoch in itertools.count():
        solver.ascend(np.random.default_rng([0, epoch]).permutation(count))
        if solver.gap <= gap:
            break
    return solver, epoch + 1


def compare(rows: Rows, loss: str, repeats: int) -> None:
    x, y = rows.matrix.astype(np.float64), rows.targets
    bound = sdca(rows, loss, PRECISION / 100)[0].dual

    def excess(w: Any) -> float:
        w = w.ravel()
        return float((LOSSES[loss]((2 * y - 1) * (x @ w)).mean() + w @ w / 2 / len(y)) / bound - 1)

    solver, passes = sdca(rows, loss)
    sides: dict[str, Callable[[], Any]] = {"sdca": lambda: sdca(rows, loss)}
    notes = {"sdca": f"{excess(solver.weights):>10.1e}  {passes} passes"}
    for name, make in RIVALS[loss].items():
        for tol in TOLERANCES:
            model = make(tol=tol, fit_intercept=False, max_iter=100_000, random_state=0)
            if (above := excess(model.fit(x, y).coef_)) <= PRECISION:
                break
        sides[name] = functools.partial(model.fit, x, y)
        notes[name] = f"{above:>10.1e}  tol {tol:.0e}"
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _, (name, side) in itertools.product(range(repeats), sides.items()):
        start = time.perf_counter()
        side()
        times[name].append(time.perf_counter() - start)
    for name, taken in times.items():
        seconds = statistics.median(taken)
        ratio = statistics.median(times["sdca"]) / seconds
        print(f"{loss:<10}{name:<17}{seconds:>8.3f}{ratio:>13.2f}{notes[name]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="a table with two classes, such as Adult")
    parser.add_argument("--target", default="income")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    data = TableData(path=options.path, target=options.target).load(DataContext())
    if len(data.schema.labels) != 2:
        parser.error(f"'{options.target}' must have two classes")
    whole, part = read_rows(data), slice(options.rows)
    rows = Rows(whole.matrix[part], whole.targets[part], np.ones_like(whole.weights[part]))
    print("{:,} rows, {:,} columns, medians of {}".format(*rows.matrix.shape, options.repeats))
    print(f"{'loss':<10}{'solver':<17}{'seconds':>8}{'sdca / this':>13}{'excess':>10}")
    with warnings.catch_warnings(action="ignore"):
        for loss in LOSSES:
            compare(rows, loss, options.repeats)


if __name__ == "__main__":
    main()
