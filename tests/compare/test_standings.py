"""The analysis, on run folders whose scores are written here."""

import itertools
from contextlib import closing
from types import SimpleNamespace

import pytest

from pipeline.compare import tables
from pipeline.compare.caveats import caveats
from pipeline.compare.page import comparison_page
from pipeline.compare.record import Comparison, Request
from pipeline.compare.standings import judge_experiment, pick_winners, read_run
from pipeline.errors import RunError, UserError
from pipeline.record.folder import RunFolder
from pipeline.record.journal import Journal
from pipeline.record.result import Result
from pipeline.record.status import Diverged
from pipeline.report.page import write_page

DIVERGED, CRASHED = "Training diverged: the loss is not finite.", "KeyError: 'x'"
SPACE = "optimizer.lr=tag(log,interval(0.001,1))"
VALLEY = [[3.0], [1.0], [2.0]]


@pytest.fixture
def analyse(tmp_path):
    """Takes each optimizer's trials and seeds: a validation curve, or the error of a failure."""
    numbers = itertools.count()

    def run(outcome, rate, direction, test_spec, metric=None):
        folder = RunFolder(tmp_path / str(next(numbers)))
        folder.path.mkdir()
        result = Result(status="failed", objective_name="validation/m", direction=direction)
        if isinstance(outcome, str):
            result.fail(Diverged(outcome) if outcome == DIVERGED else RunError(outcome))
        else:
            with closing(Journal(folder.journal_file)) as journal:
                for index, value in enumerate(outcome, 1):
                    journal.log(10 * index, {"validation/m": value})
            best = {"min": min, "max": max}[direction](outcome)
            result.status, result.objective, result.steps = "finished", best, 10 * len(outcome)
            result.training_seconds = result.steps / 100
            # Tuning trials' test scores run the other way, so reading them would show.
            result.metrics = {test_spec: {"rows": 1000, "m": best if metric else -best, "n": 7.0}}
        folder.write_result(result)
        return read_run(tmp_path, folder.path.name, [f"optimizer.lr={rate}"], 0, metric)

    def analyse(direction="min", test_spec="test", **given):
        entries = [SimpleNamespace(label=label, space=[SPACE]) for label in given]
        workload = SimpleNamespace(
            name="w", entries=entries, test_spec="test", differences=lambda entry: []
        )
        trials = [
            [run(outcome, 10.0 ** (n - 3), direction, test_spec) for n, outcome in enumerate(tried)]
            for tried, _ in given.values()
        ]
        experiment = pick_winners(tmp_path, workload, trials)
        for label, (_, seeds) in given.items():
            reruns = [run(outcome, 0.01, direction, test_spec, "test/m") for outcome in seeds]
            experiment.optimizers[label].seeds = reruns
        count = max(len(seeds) for _, seeds in given.values())
        judge_experiment(tmp_path, experiment, count, len(given) - 1)
        experiment.warnings = caveats(workload, experiment)
        # Whatever happened, it must be possible to show it.
        comparison = Comparison(
            status="finished",
            baseline=entries[0].label,
            verdicts=experiment.verdicts,
            request=Request(optimizers=list(given), trials=3, seeds=count),
            experiments=[experiment],
        )
        write_page(comparison_page(tmp_path, comparison), tmp_path / "page.html")
        return experiment

    return analyse


def test_winners_are_picked_on_validation_and_edges_are_named(analyse):
    seeds = [[1.0], [1.1], [0.9]]
    found = analyse(a=(VALLEY, seeds), b=([[3.0], [2.0], [1.0]], [[5.0], [5.2], [4.9]]))
    winners = [standing.winner.settings["optimizer.lr"] for standing in found.optimizers.values()]
    assert (winners, found.verdicts) == ([0.01, 0.1], {"b": "worse"})
    [warning] = found.warnings
    assert "b's best lr, 0.1, is the highest" in warning
    assert "'b.lr=tag(log,interval(0.00333,3))'" in warning
    assert found.optimizers["a"].other_metrics == {"n": 7.0}


def test_a_metric_that_rises(analyse):
    found = analyse(
        "max", a=(VALLEY, [[1.0], [1.1], [0.9]]), b=(VALLEY, [[1, 5.0], [2, 5.2], [1, 5]])
    )
    assert found.optimizers["a"].winner.validation == 3.0
    assert (found.verdicts, found.target) == ({"b": "better"}, 0.9)


def test_steps_to_target_count_seeds_that_never_arrive(analyse):
    found = analyse(
        a=(VALLEY, [[5, 2, 1], [5, 5, 1], [2, 2, 2]]),
        b=(VALLEY, [[1, 1, 1], [1, 1, 1], [5, 1, 1]]),
        c=(VALLEY, [[1, 1, 1], [9, 9, 9], [9, 9, 9]]),
    )
    a, b, c = (standing.pace for standing in found.optimizers.values())
    assert found.target == 2
    assert (a.steps_to_target, a.seeds_on_target, a.trials_on_target) == (20, 3, 2)
    assert (a.seconds_to_target, a.seconds_per_step) == pytest.approx((0.2, 0.01))
    assert (b.steps_to_target, c.steps_to_target, c.seeds_on_target) == (10, None, 1)


def test_survivors_do_not_win(analyse):
    steady = [[1.0], [1.1], [0.9], [1.05], [0.95]]
    found = analyse(a=(VALLEY, steady), b=(VALLEY, [[0.1], [0.11], DIVERGED, DIVERGED, CRASHED]))
    assert found.verdicts == {"b": "no detectable difference"}
    assert "b failed on 3 of 5 seeds" in found.warnings[0]
    assert CRASHED in found.warnings[0]
    assert "(2 of 5 seeds)" in tables.score_table(found).rows[1][2]
    assert tables.pace_table(found).rows[1][-1] == "2 of 5 seeds"


def test_one_that_never_trains_loses_even_on_two_seeds(analyse):
    never, fine = ([DIVERGED] * 3, []), (VALLEY, [[1.0], [1.1]])
    assert analyse(a=fine, b=never).verdicts == {"b": "worse"}
    found = analyse(a=never, b=fine, c=never)
    assert found.verdicts == {"b": "better", "c": "no detectable difference"}
    assert "a failed in every trial" in found.warnings[0]


def test_no_verdict_without_evidence(analyse):
    with pytest.raises(RunError, match="Every trial of b on w crashed: KeyError"):
        analyse(a=(VALLEY, []), b=([CRASHED] * 3, []))
    with pytest.raises(RunError, match="No trial on w finished"):
        analyse(a=([DIVERGED], []), b=([DIVERGED], []))
    with pytest.raises(UserError, match="needs test rows"):
        analyse(test_spec="validation", a=(VALLEY, []), b=(VALLEY, []))


@pytest.mark.parametrize(
    ("b", "warning"),
    [
        (([[1.0]] * 3, [[2.0], [3.0], [4.0]]), "its space makes no difference"),
        (([[1.0]], [[2.0], [3.0], [4.0]]), "was not tuned"),
        (([[1.0]], [[2.0], [3.0], [4.0]]), "b had 1 trial(s) and a had 3"),
        (([[2.0], [1.0], CRASHED], [[2.0], [3.0], [4.0]]), "1 of b's 3 trials crashed"),
        ((VALLEY, [[2.0]] * 3), "b scored the same on every seed"),
        ((VALLEY, [[1.0], [2.0], [3.0]]), "exactly the same on every seed"),
        ((VALLEY, [[1.1], [2.1], [3.1]]), "luck in the tuning"),
        ((VALLEY, [[2.0, 2.0], [3.0, 3.0], [5.0, 5.0]]), "b ran 20 steps and a ran 10"),
    ],
)
def test_warnings(analyse, b, warning):
    assert warning in " ".join(analyse(a=(VALLEY, [[1.0], [2.0], [3.0]]), b=b).warnings)


def test_a_mixed_verdict_says_where():
    found = {"x": "better", "y": "worse", "z": "worse"}
    experiments = [SimpleNamespace(name=name, verdicts={"b": v}) for name, v in found.items()]
    comparison = SimpleNamespace(baseline="a", verdicts={"b": "mixed"}, experiments=experiments)
    assert tables.sentence(comparison, "b") == "b is mixed against a (better on x; worse on y, z)."
