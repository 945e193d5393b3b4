import runpy

import numpy as np
import pytest
from repository import ROOT
from scipy import stats

from pipeline.compare.record import NO_DIFFERENCE, judge, mean_interval, overall

SIMULATION = runpy.run_path(str(ROOT / "benchmarks/verdicts.py"))
MANY = 10**9
STEADY = [1.0, 1.1, 0.9, 1.05, 0.95]
OPPOSITE = {"better": "worse", "worse": "better", NO_DIFFERENCE: NO_DIFFERENCE}


@pytest.mark.parametrize(("seeds", "comparisons"), [(2, 1), (5, 1), (5, 6), (30, 3)])
def test_differences_equal_scipys_paired_test_under_bonferroni(seeds, comparisons):
    own, first = np.random.default_rng(seeds).normal([[3], [2]], size=(2, seeds)).tolist()
    expected = stats.ttest_rel(own, first)
    found = judge(own, first, "min", MANY, comparisons)
    interval = tuple(expected.confidence_interval(1 - 0.05 / comparisons))
    assert (found.difference.low, found.difference.high) == pytest.approx(interval)
    assert found.p_value == pytest.approx(min(1, comparisons * expected.pvalue))
    mean = mean_interval(own, MANY)
    assert (mean.low, mean.high) == pytest.approx(stats.ttest_1samp(own, 0).confidence_interval())


def test_failed_seeds_rank_last_as_in_scipy():
    own, first = [0.5, None, 0.7, None, 0.9], [1.0, 1.1, None, 0.7, 0.95]
    ranks = stats.rankdata([np.inf if score is None else score for score in own + first])
    found = judge(own, first, "min", MANY, 1)
    assert found.p_value == pytest.approx(stats.ttest_rel(ranks[:5], ranks[5:]).pvalue)
    assert (found.difference, found.wins) == (None, 3)


def test_swapping_the_sides_or_the_direction_mirrors_the_verdict():
    random, seen = np.random.default_rng(0), set()
    for _ in range(300):
        scores = random.normal([[random.normal(0, 3)], [0]], size=(2, 5))
        own, first = np.where(random.random((2, 5)) < 0.1, None, scores).tolist()
        found = judge(own, first, "min", 100, 2)
        seen.add(found.verdict)
        assert judge(first, own, "min", 100, 2).verdict == OPPOSITE[found.verdict]
        negated = [[score and -score for score in side] for side in (own, first)]
        assert judge(*negated, "max", 100, 2).verdict == found.verdict
        assert (found.p_value < 0.05) == (found.verdict != NO_DIFFERENCE)
    assert seen == set(OPPOSITE)


@pytest.mark.parametrize(
    ("own", "first", "verdict"),
    [
        (STEADY, STEADY, NO_DIFFERENCE),
        ([0.0] * 5, [0.0] * 5, NO_DIFFERENCE),
        ([score + 1e-7 for score in STEADY], STEADY, NO_DIFFERENCE),
        ([175 / 180] * 3, [174 / 180] * 3, NO_DIFFERENCE),
        ([2.0] * 5, [1.0] * 5, "worse"),
        ([None] * 5, STEADY, "worse"),
        ([None] * 5, [None] * 5, NO_DIFFERENCE),
        ([0.1, 0.1, None, None, None], STEADY, NO_DIFFERENCE),
        ([5.0, 5.1, 4.9, 5.2, None], STEADY, "worse"),
        ([5.0, 5.1, 4.9, 5.2, 23.0], STEADY, "worse"),
        ([5.0, 5.1, 4.9, 5.2, 7000.0], STEADY, "worse"),
        ([1e200, 1.0, 1.0, 1.0, 1.0], STEADY, NO_DIFFERENCE),
    ],
)
def test_awkward_scores(own, first, verdict):
    assert judge(own, first, "min", 180, 1).verdict == verdict


def test_overall():
    assert overall([NO_DIFFERENCE, NO_DIFFERENCE]) == NO_DIFFERENCE
    assert overall(["better", NO_DIFFERENCE]) == "better"
    assert overall(["worse", "worse"]) == "worse"
    assert overall(["better", NO_DIFFERENCE, "worse"]) == "mixed"
    assert overall(["better", "no verdict"]) == "no verdict"


@pytest.mark.parametrize("name", SIMULATION["EQUAL"])
def test_equal_optimizers_are_called_different_5_percent_of_the_time_at_most(name):
    called = SIMULATION["simulate"](SIMULATION["EQUAL"][name], seeds=5, repeats=200)["any"]
    assert stats.binomtest(called, 200, 0.05, alternative="greater").pvalue > 0.1


@pytest.mark.parametrize(
    ("name", "least"), [("by 4 sd", 0.97), ("by 4 sd on 1 of 4 experiments", 0.85)]
)
def test_a_worse_optimizer_is_found(name, least):
    assert SIMULATION["simulate"](SIMULATION["WORSE"][name], 5, 200)["worse"] >= least * 200
