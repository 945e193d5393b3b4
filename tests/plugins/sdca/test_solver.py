import numpy as np
import pytest
from pipeline_sdca.rows import Rows
from pipeline_sdca.solver import Solver
from scipy import optimize, sparse, special
from sklearn.linear_model import ElasticNet, LogisticRegression, RidgeClassifier
from sklearn.svm import LinearSVC

COUNT, L2 = 200, 0.005


def problem(classes, weighted, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(COUNT, 8)) * (random.random((COUNT, 8)) < 0.6)
    x = np.c_[x, np.ones(COUNT)].astype(np.float32).astype(np.float64)
    truth = random.normal(size=(9, classes or 2)) * (np.arange(9) % 2 == 0)[:, None]
    scores = x @ truth + random.normal(size=(COUNT, classes or 2))
    weights = np.ceil(random.lognormal(size=COUNT)) if weighted else np.ones(COUNT)
    return x, scores.argmax(1) if classes else scores, weights


def objective(w, x, y, weights, classes, loss, l2, l1):
    scores = x @ w.T
    if classes:
        signs = np.where(y[:, None] == np.arange(classes), 1, -1)[:, -len(w) :]
        slack = np.maximum(1 - signs * scores, 0)
    if loss == "squared":
        losses = (scores - (signs if classes else y)) ** 2 / 2
    elif loss == "logistic":
        logits = np.c_[np.zeros(len(x)), scores][:, -classes:]
        losses = -special.log_softmax(logits, 1)[np.arange(len(x)), y, None]
    else:
        losses = slack if loss == "hinge" else special.huber(1, slack)
    return np.average(losses.sum(1), weights=weights) + l2 / 2 * (w**2).sum() + l1 * abs(w).sum()


def reference(x, y, weights, classes, loss, l2, l1):
    """scikit-learn's weights; SciPy's for the smoothed hinge, which scikit-learn lacks."""
    if loss == "smoothed_hinge":
        start = np.zeros((1 if classes == 2 else classes, x.shape[1]))
        rest = (x, y, weights, classes, loss, l2, l1)
        found = optimize.minimize(lambda w: objective(w.reshape(start.shape), *rest), start.ravel())
        return found.x.reshape(start.shape)
    c, ratio = 1 / ((l1 + l2) * weights.sum()), l1 / (l1 + l2)
    options = {"fit_intercept": False, "tol": 1e-8, "max_iter": 100_000, "random_state": 0}
    if loss == "logistic" and l1:  # With uneven weights, saga does not converge.
        x, y, weights = x.repeat(weights.astype(int), 0), y.repeat(weights.astype(int)), None
    if loss == "logistic":
        model = LogisticRegression(C=c, l1_ratio=ratio, solver="saga" if l1 else "lbfgs", **options)
    elif loss == "hinge":
        model = LinearSVC(C=c, loss="hinge", **options)
    else:
        model = RidgeClassifier(1 / c, **options) if classes else None
        model = model or ElasticNet(l1 + l2, l1_ratio=ratio, **options)
    return np.atleast_2d(model.fit(x, y, sample_weight=weights).coef_)


def solver_for(x, y, weights, *settings):
    return Solver(Rows(sparse.csr_array(x.astype(np.float32)), y, weights), *settings)


def solve(solver, order=None):
    random = np.random.default_rng(0)
    for _ in range(3000):
        solver.ascend(random.permutation(COUNT) if order is None else order)
        yield solver
        if solver.gap <= 1e-4:
            return
    pytest.fail(f"the gap is still {solver.gap}")


@pytest.mark.filterwarnings("ignore:Coordinate descent without L1")
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("classes", "loss", "l1"),
    [
        *((classes, "logistic", l1) for classes in (2, 4) for l1 in (0, 0.02)),
        *((n, loss, 0) for n in (2, 3) for loss in ("hinge", "smoothed_hinge", "squared")),
        (None, "squared", 0),
        (None, "squared", 0.1),
    ],
)
def test_each_pass_brackets_the_optimum_and_the_last_reaches_it(classes, loss, l1, weighted):
    settings = (*problem(classes, weighted), classes, loss, L2, l1)
    best = reference(*settings)
    optimum = objective(best, *settings)
    for solver in solve(solver_for(*settings)):
        assert solver.objective == pytest.approx(objective(solver.weights, *settings), rel=1e-9)
        assert solver.dual <= optimum + 1e-12
    assert solver.objective == pytest.approx(optimum, rel=1e-4)
    if l1:
        assert (solver.weights == 0).any()
        assert abs(best[solver.weights == 0]).max() < 1e-3


@pytest.mark.parametrize("loss", ["hinge", "smoothed_hinge"])
def test_l1_with_a_hinge_matches_a_constrained_solver(loss):
    x, y, weights = problem(2, weighted=True)
    settings = (x, y, weights, 2, loss, L2, 0.02)
    signed, shares = x * (2 * y[:, None] - 1), weights / weights.sum()

    def negative_dual(amounts):
        sums = (shares * amounts) @ signed
        w = (sums - sums.clip(-0.02, 0.02)) / L2
        smooth = amounts * (loss == "smoothed_hinge")
        value = L2 / 2 * w @ w - shares @ (amounts - smooth * amounts / 2)
        return value, shares * (signed @ w - 1 + smooth)

    box = [(0, 1)] * COUNT
    found = optimize.minimize(negative_dual, np.zeros(COUNT), jac=True, bounds=box, tol=1e-14)
    *_, solver = solve(solver_for(*settings))
    assert objective(solver.weights, *settings) == pytest.approx(-found.fun, rel=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_it_converges_on_awkward_problems(seed):
    """Uneven scales and weights, rows that count for nothing, and a weak or a strong l2."""
    random = np.random.default_rng(seed)
    classes, loss = (2, 3)[seed % 2], ("logistic", "hinge", "squared")[seed % 3]
    x, y, weights = problem(classes, weighted=True, seed=seed)
    x[0] *= 10
    weights[1:9] = 0
    settings = (x, y, weights, classes, loss, 10 ** random.uniform(-4, 1), 0)
    *_, solver = solve(solver_for(*settings))
    assert solver.objective == pytest.approx(objective(solver.weights, *settings), rel=1e-5)


def test_it_converges_on_rows_sorted_by_class_without_shuffling():
    x, y, weights = problem(2, weighted=False)
    settings = (x, y, weights, 2, "logistic", L2, 0)
    *_, solver = solve(solver_for(*settings), order=np.argsort(y))
    assert solver.objective == pytest.approx(objective(reference(*settings), *settings), rel=1e-4)
