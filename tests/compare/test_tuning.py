"""The protocol by itself, on losses that are formulas of the rate."""

import math
import random
from itertools import chain

import numpy as np
import pytest
from scipy import stats

from pipeline.compare.tuning import Budget, Score, SingleTuning, Space, Tuning

DEFAULT = "optimizer.lr=tag(log, interval(3.33e-05, 0.03))"


def value(point, index=0):
    return float(point.overrides[index].partition("=")[2])


def valley(best):
    """Stands still far under the best rate, and diverges far over it."""
    return lambda rate: math.inf if rate > 300 * best else min(9, math.log10(rate / best) ** 2 + 1)


def tuned(loss, budgets=((6, 5),), space=None, protocol=Tuning):
    tuning = protocol(space or Space([DEFAULT]), 0, [Budget(*budget) for budget in budgets])
    for point in chain.from_iterable(chain(tuning.scan(), tuning.tune())):
        tuning.scores[point] = Score(*[loss(value(point))] * 2)
    return tuning


def test_a_seeds_points_are_even_in_each_dimension():
    space = Space(["a=tag(log,interval(1e-9,1e9))", "b=interval(0.0,0.9)", "c=1,2,3"])
    for seed in range(20):
        points = space.points(seed, 9, 9, 0)
        a, b, c = (sorted(value(point, index) for point in points) for index in range(3))
        assert np.diff(np.log10(a)) == pytest.approx(2, abs=0.01)
        assert np.diff(b) == pytest.approx(0.1, abs=0.001)
        assert (a[0] >= 1e-9, a[-1] <= 1e9, b[0] >= 0, b[-1] <= 0.9) == (True,) * 4
        assert c == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert len(Space(["a=x,y", "b=1,2"]).points(0, 9, 9, 0)) == 4
    assert [value(point) for point in Space([DEFAULT]).points(3, 1, 1, 0)] == [0.001]


def test_no_rate_is_favoured_over_the_seeds():
    space = Space([DEFAULT])
    positions = [space.points(seed, 6, 6, 0.3)[0].position for seed in range(500)]
    assert stats.kstest(positions, stats.uniform(0.3 - 0.75, 1.5).cdf).pvalue > 0.01


def test_more_trials_and_a_moved_range_keep_the_points_they_can():
    space, draw = Space([DEFAULT, "b=interval(0.0,1.0)"]), random.Random(0)
    for seed in range(50):
        centre, count = draw.uniform(-9, 9), draw.randint(7, 30)
        points = space.points(seed, 6, 6, centre)
        assert space.points(seed, count, 6, centre)[:6] == points
        kept = {point for point in points if point.position >= centre - 0.25}
        assert len(kept) == 4
        assert kept < set(space.points(seed, 6, 6, centre + 0.5))


@pytest.mark.parametrize("best", [1e-12, 3e-8, 2e-5, 0.001, 0.04, 7, 5e3, 1e6])
def test_the_best_rate_is_found_in_any_units_with_the_same_number_of_chances(best):
    tuning = tuned(valley(best))
    assert tuning.problem is None
    assert [len(points) for points in tuning.trials] == [6] * 5
    # Half of the distance between two trials.
    assert all(abs(math.log10(value(w) / best)) < 0.13 for w in tuning.winners())
    assert len(tuning.scores) <= 30 + 25 + 15


def test_a_dip_among_dead_networks_is_not_taken_for_the_best_rate():
    dead = {-6: 50, -5: 70, -4: 2.4, -3: 2.3, -2: 9, -1: 80, 0: 900}
    tuning = tuned(lambda rate: dead.get(round(math.log10(rate))) or valley(1e-9)(rate))
    assert 10**tuning.centre * 0.001 == pytest.approx(1e-9, rel=0.5, abs=0)


@pytest.mark.parametrize(
    ("loss", "problem"),
    [
        (lambda rate: math.inf, "it failed at every rate from 1e-15 to 1"),
        (lambda rate: 2.3 + 1e-7 * math.sin(rate), "the same at every rate from 1e-15 to 1e+09"),
        (lambda rate: -math.log(rate), "not enclosed by those from 1e-06 to 1e+09"),
    ],
)
def test_a_rate_that_cannot_be_enclosed_costs_no_seeds(loss, problem):
    tuning = tuned(loss)
    assert problem in tuning.problem
    assert {point.seed for point in tuning.scores} == {0}


def test_an_objective_that_keeps_leaving_the_range_gets_no_verdict():
    tuning = Tuning(Space([DEFAULT]), 0, [Budget(6, 5)])
    for point in chain.from_iterable(chain(tuning.scan(), tuning.tune())):
        tuning.scores[point] = Score(objective=-point.position, loss=valley(0.001)(value(point)))
    assert "still at the edge after 4 moves" in tuning.problem


def test_a_typed_range_is_kept():
    tuning = tuned(valley(50), space=Space([DEFAULT], is_rate_typed=True))
    assert (tuning.problem, len(tuning.scores)) == (None, 30)
    assert all(3.33e-05 <= value(point) <= 0.03 for point in tuning.scores)


def test_an_extension_reuses_every_run():
    first, extended = tuned(valley(0.004)), tuned(valley(0.004), [(6, 5), (9, 8)])
    assert set(first.scores) < set(extended.scores)
    assert set(first.candidates()) < set(extended.candidates())
    assert [len(points) for points in extended.trials] == [9] * 8


def test_format_1_asks_for_the_points_that_it_did():
    tuning = tuned(valley(0.002), [(9, 2)], protocol=SingleTuning)
    rates = [4.9e-05, 0.0001, 0.00022, 0.00047, 0.001, 0.0021, 0.0045, 0.0097, 0.021]
    assert sorted(map(value, tuning.candidates())) == rates
    assert [(point.seed, value(point)) for point in tuning.winners()] == [(1, 0.0021), (2, 0.0021)]
