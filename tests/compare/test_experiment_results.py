"""The analysis, on run folders whose scores are written here."""

import csv
import itertools
from contextlib import closing
from types import SimpleNamespace

import pytest

from pipeline.compare import studies, tables
from pipeline.compare.caveats import caveats
from pipeline.compare.experiment_results import judge_experiment
from pipeline.compare.record import Comparison, ComparisonRequest, Experiment, OptimizerResult
from pipeline.compare.report import comparison_page, write_report
from pipeline.compare.stages import TuningRuns
from pipeline.compare.tuning import Budget, Space, Tuning
from pipeline.core.config.compose import Composer
from pipeline.core.errors import RunError, UserError
from pipeline.store.folder import RunFolder
from pipeline.store.journal import Journal
from pipeline.store.result import Diverged, Result

DIVERGED, CRASHED = "Training diverged: the loss is not finite.", "KeyError: 'x'"
RATES = [0.001, 0.01, 0.1]
VALLEY = [2, 0, 1]


@pytest.fixture
def analyse(tmp_path, project):
    """Takes, for each optimizer, what each rate adds to a score and each seed's validation curve.
    Either may be the error of a failure. Without rates, or with a function of the rate's power of
    ten, the range is searched for."""
    numbers, config = itertools.count(), Composer().config(["scheduler=wsd"])

    def write_run(added, curve, direction, test_spec, constant):
        folder = RunFolder(tmp_path / str(next(numbers)))
        folder.path.mkdir()
        folder.config_file.write_text("optimizer: {name: o}")
        result = Result(objective_name="validation/m", direction=direction)
        if error := next((part for part in (added, curve) if isinstance(part, str)), None):
            result.fail(Diverged(error) if error == DIVERGED else RunError(error))
        else:
            with closing(Journal(folder.journal_file)) as journal:
                for index, value in enumerate(curve, 1):
                    journal.log(10 * index, {"validation/m": value + added})
            best = {"min": min, "max": max}[direction](curve)
            result.status, result.objective, result.steps = (
                "finished",
                best + added,
                10 * len(curve),
            )
            result.best_step, result.stopped = result.steps, {"by": "max_steps"}
            by_spec = {"test": {"m": constant}, "validation": {"loss": constant}}
            result.baselines = {"constant": by_spec}
            # The rates' test scores run the other way, so choosing by them would show.
            result.metrics = {test_spec: {"rows": 1000, "m": best - added, "n": 7.0}}
        folder.write_result(result)
        return folder.path.name, result

    def contest(label, costs, curves, *kind):
        rates = "tag(log,interval(0.001,1))"
        if costs and not callable(costs):
            rates = ",".join(map(str, RATES[: len(costs)]))
        space = Space([f"optimizer.lr={rates}"])
        entry = SimpleNamespace(label=label, overrides=lambda point: point.overrides)
        vars(entry).update(config=config, dropped={}, is_tunable=True)
        found = TuningRuns(entry, tuning := Tuning(space, 0, [Budget(3, len(curves))]))
        for points in itertools.chain(tuning.scan(), tuning.tune()):
            for index, point in enumerate(points):
                if callable(costs):
                    added = costs(point.position)
                else:
                    added = costs[index % len(costs)] if costs else 0
                if point not in found.runs:
                    found.record(point, *write_run(added, curves[point.seed - 1], *kind))
        return found

    def analyse(direction="min", test_spec="test", name="w", constant=None, **given):
        kind = (direction, test_spec, constant)
        contests = [contest(label, *sides, *kind) for label, sides in given.items()]
        workload = SimpleNamespace(
            name=name,
            entries=[found.entry for found in contests],
            test_spec="test",
            curve_spec="validation",
            budget="",
            recipe=name,
            study=name,
            swept={},
            scores_last_weights=False,
            differences=lambda entry, against: [],
        )
        request = ComparisonRequest(optimizers=list(given), trials=3, seeds=len(given["a"][1]))
        comparison = analyse.comparison = Comparison(baseline="a", request=request)
        experiment = judge_experiment(tmp_path, comparison, workload, contests, len(given) - 1)
        experiment.warnings = caveats(workload, experiment)
        comparison.experiments, comparison.verdicts = [experiment], experiment.verdicts
        comparison.end()
        comparison_page(tmp_path, comparison)  # Whatever happened, it must be possible to show it.
        return experiment

    return analyse


def test_winners_are_picked_on_validation_and_edges_are_named(analyse):
    seeds = [[1.0], [1.1], [0.9]]
    found = analyse(a=(VALLEY, seeds), b=([2, 1, 0], [[5.0], [5.2], [4.9]]))
    winners = [standing.winner.settings["optimizer.lr"] for standing in found.optimizers.values()]
    assert (winners, found.verdicts) == ([0.01, 0.1], {"b": "worse"})
    [warning] = found.warnings
    assert "b's best lr, 0.1, is the highest" in warning
    assert "'b.lr=tag(log,interval(0.00333,3))'" in warning
    assert found.optimizers["a"].other_metrics == {"n": 7.0}


def test_a_metric_that_rises(analyse):
    found = analyse(
        "max", a=([-2, 0, -1], [[1.0], [1.1], [0.9]]), b=([-2, 0, -1], [[1, 5.0], [2, 5.2], [1, 5]])
    )
    assert found.optimizers["a"].winner.settings == {"optimizer.lr": 0.01}
    assert found.verdicts == {"b": "better"}


def test_no_verdict_unless_one_beats_the_constant_baseline(analyse):
    sides = {"a": (VALLEY, [[2.0], [2.1], [1.9]]), "b": (VALLEY, [[5.0], [5.2], [4.9]])}
    assert analyse(constant=2.5, **sides).verdicts == {"b": "worse"}
    assert analyse(constant=1.5, **sides).verdicts == {"b": "no verdict"}
    assert "since neither beats the constant baseline." in tables.sentence(analyse.comparison, "b")


@pytest.mark.parametrize(
    ("costs", "start", "constant", "verdict"),
    [
        pytest.param(lambda power: 10.0**power, 2.4, 2.3, "worse", id="ascent"),
        pytest.param(lambda power: 10.0**power, 2.2, 2.3, "worse", id="from a lucky start"),
        pytest.param(lambda power: 10.0**power, 2.4, None, "worse", id="without a baseline"),
        pytest.param(lambda power: 0, 2.4, 2.3, "worse", id="never moves"),
        pytest.param(lambda power: DIVERGED, 2.4, 2.3, "worse", id="always diverges"),
        pytest.param(lambda power: 0, 1.5, 2.3, "no verdict", id="learns, but ignores its rate"),
        pytest.param(lambda power: power / 20, 2.1, 2.3, "no verdict", id="needs a lower rate"),
    ],
)
def test_one_that_learns_at_no_rate_is_worse(analyse, costs, start, constant, verdict):
    learns, other = (VALLEY, [[1.0], [1.1]]), (costs, [[start]] * 2)
    assert analyse(constant=constant, a=learns, b=other).verdicts == {"b": verdict}
    opposite = verdict.replace("worse", "better")
    assert analyse(constant=constant, a=other, b=learns, c=other).verdicts == {
        "b": opposite,
        "c": "no verdict",
    }


def test_ascent_is_worse_than_one_whose_loss_falls_at_every_higher_rate(analyse):
    ascent = (lambda power: 10.0**power, [[2.4]] * 2)
    endless = (lambda power: -power / 20, [[1.0]] * 2)
    found = analyse(constant=2.3, a=endless, b=ascent)
    assert found.optimizers["a"].problem
    assert found.verdicts == {"b": "worse"}
    idle = (lambda power: 0, [[2.2]] * 2)
    assert analyse(constant=2.3, a=idle, b=ascent).verdicts == {"b": "no verdict"}


def test_only_a_tuned_optimizer_counts_for_a_speedup(analyse):
    seeds = [[1.0], [1.1]]
    found = analyse(
        a=(VALLEY, seeds), b=([0], seeds), c=([], [[9]] * 2), d=(VALLEY, [[1], CRASHED])
    )
    assert [standing.why_no_speedup for standing in found.optimizers.values()] == [
        None,
        "had one trial a seed, and so was not tuned",
        "has no best rate",
        "failed on a seed",
    ]


def test_the_best_rate_and_the_gap_against_a_key(analyse):
    seeds, experiments = [[1.0], [1.1], [0.9]], []
    for width, costs, gap in ((64, [0, 1, 2], 3), (32, VALLEY, 1)):
        for steps in (10, 20):
            other = [[score + gap * steps] for [score] in seeds]
            experiments.append(analyse(a=(costs, seeds), b=(VALLEY, other)))
            experiments[-1].swept = {"model.width": width, "trainer.max_steps": steps}
    analyse.comparison.experiments = experiments
    rates, gaps, *by_budget = studies.scaling_charts(analyse.comparison)
    assert rates.title == "w, trainer.max_steps=20: the best rate against model.width"
    assert rates.lines[0].points == [(32, pytest.approx(0.01)), (64, pytest.approx(0.001))]
    assert gaps.lines[0].points == [(32, pytest.approx(20)), (64, pytest.approx(60))]
    assert [chart.x_label for chart in by_budget] == ["trainer.max_steps"] * 4


def test_survivors_do_not_win(analyse):
    steady = [[1.0], [1.1], [0.9], [1.05], [0.95]]
    found = analyse(a=(VALLEY, steady), b=(VALLEY, [[0.1], [0.11], DIVERGED, DIVERGED, CRASHED]))
    assert found.verdicts == {"b": "no detectable difference"}
    assert "b failed on 3 of 5 seeds" in found.warnings[1]
    assert CRASHED in found.warnings[1]
    assert "(2 of 5 seeds)" in tables.score_table(found).rows[1][2]
    assert tables.tuning_table(found).rows[1][-1] == "6 of 15"


def test_one_that_never_trains_loses_even_on_two_seeds(analyse):
    never, fine = ([DIVERGED] * 3, [[1], [1]]), (VALLEY, [[1.0], [1.1]])
    assert analyse(a=fine, b=never).verdicts == {"b": "worse"}
    found = analyse(a=never, b=fine, c=never)
    assert found.verdicts == {"b": "better", "c": "no verdict"}
    assert "a failed in every trial" in found.warnings[0]


def test_no_verdict_without_evidence(analyse):
    with pytest.raises(RunError, match="No trial on w finished"):
        analyse(a=([DIVERGED], [[1], [1]]), b=([DIVERGED], [[1], [1]]))
    with pytest.raises(UserError, match="needs test rows"):
        analyse(test_spec="validation", a=(VALLEY, [[1], [1]]), b=(VALLEY, [[1], [1]]))


def test_no_verdict_without_a_best_rate_and_the_files_for_a_paper(analyse, tmp_path):
    fine, poor = (VALLEY, [[1.0], [1.1], [0.9]]), (VALLEY, [[5.0], [5.2], [4.9]])
    found = analyse(name="=50% a_b & $c$", a=fine, b=([], [[9.0]] * 3), c=poor)
    assert found.verdicts == {"b": "no verdict", "c": "worse"}
    assert "it scored the same at every rate" in found.warnings[0]
    assert (len(found.optimizers["b"].extra_trials), found.optimizers["b"].seeds) == (25, [])
    assert tables.sentence(analyse.comparison, "b").startswith("b: no verdict against a")

    write_report(tmp_path, analyse.comparison)
    rows = list(csv.DictReader((tmp_path / "tables/scores.csv").read_text().splitlines()))
    assert [row["verdict"] for row in rows] == ["", "no verdict", "worse"]
    assert float(rows[2]["difference"]) == pytest.approx((4 + 4.1 + 4) / 3)
    assert rows[0]["experiment"] == "'=50% a_b & $c$"
    assert len((tmp_path / "tables/runs.csv").read_text().splitlines()) == 1 + 9 + 25 + 9
    assert r"& =50\% a\_b \& \$c\$ & overall \\" in (tmp_path / "tables/verdicts.tex").read_text()
    assert (tmp_path / "figures/1-50-a_b-c-lr.pdf").read_bytes().startswith(b"%PDF")


def test_a_change_of_code_between_the_runs_is_named():
    versions = {"torch": ["2.13"], "optimizer.mine": ["sha256:a", "sha256:b"]}
    comparison = SimpleNamespace(earlier_budgets=[], experiments=[], versions=versions)
    [warning] = tables.warnings(comparison)
    assert "The code of optimizer.mine changed" in warning


@pytest.mark.parametrize(
    ("b", "warning"),
    [
        (([0, 0, 0], [[2.0], [3.0], [4.0]]), "its space makes no difference"),
        (([0], [[2.0], [3.0], [4.0]]), "was not tuned"),
        (([0], [[2.0], [3.0], [4.0]]), "b had 1 trial(s) and a had 3"),
        (([1, 0, CRASHED], [[2.0], [3.0], [4.0]]), "3 of b's 9 trials crashed"),
        ((VALLEY, [[2.0]] * 3), "b scored the same on every seed"),
        ((VALLEY, [[1.0], [2.0], [3.0]]), "exactly the same on every seed"),
        ((VALLEY, [[2.0, 2.0], [3.0, 3.0], [5.0, 5.0]]), "b ran 20 steps and a ran 10"),
    ],
)
def test_warnings(analyse, b, warning):
    assert warning in " ".join(analyse(a=(VALLEY, [[1.0], [2.0], [3.0]]), b=b).warnings)


def test_listed_values_that_were_never_tried_are_counted(analyse):
    found = analyse(a=(VALLEY, [[1.0], [2.0], [3.0]]), b=(VALLEY, [[2.0], [3.0], [5.0]]))
    entries = [SimpleNamespace(label=label) for label in "ab"]
    workload = SimpleNamespace(entries=entries, differences=lambda entry, against: [])
    assert not caveats(workload, found)
    found.optimizers["b"].space["optimizer.lr"] += ",1,10"
    [warning] = caveats(workload, found)
    assert warning.startswith("b tried only 3 of the 5 values of lr.")


def test_a_mixed_verdict_says_where():
    found = {"x": "better", "y": "worse", "z": "worse"}
    experiments = [
        Experiment.model_construct(
            name=name, verdicts={"b": v}, optimizers={"b": OptimizerResult(space={}, trials=[])}
        )
        for name, v in found.items()
    ]
    comparison = Comparison.model_construct(
        baseline="a", verdicts={"b": "mixed"}, experiments=experiments
    )
    assert tables.sentence(comparison, "b") == "b is mixed against a (better on x; worse on y, z)."
