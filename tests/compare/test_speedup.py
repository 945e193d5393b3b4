"""Speed-ups: the estimate against formulas, its coverage, and whole comparisons over budgets."""

import json
import math

import numpy as np
import pytest
import speedups as simulation
from scipy import stats

from pipeline.compare.curves import why_not_decayed
from pipeline.compare.record import Pace, Ratio, read_comparison
from pipeline.compare.report import comparison_page
from pipeline.compare.results import ComparisonResults
from pipeline.compare.speedup import ScoreCurves, add_speedups, in_time
from pipeline.compare.studies import format_ratio, sentences
from pipeline.core.config.compose import Composer
from pipeline.store.folder import RunFolder
from pipeline.store.journal import Journal
from pipeline.store.result import Result

STEPS = np.array([100, 200, 400, 800])
LUCK = np.array([0.02, -0.01, 0.0, 0.03, -0.04])


def curves(own, base, luck=LUCK):
    own, base = (np.array(scores, float)[:, None] for scores in (own, base))
    return ScoreCurves(STEPS, own + luck, base + 0 * luck, 10**9, 0.03)


@pytest.mark.parametrize("ratio", [0.3, 1, 1.7, 5])
def test_straight_curves_give_the_ratio_and_students_interval(ratio):
    found = curves(-np.log(ratio * STEPS), -np.log(STEPS)).overall()
    low, high = stats.ttest_1samp(math.log(ratio) - LUCK, 0).confidence_interval(0.97)
    expected = (ratio, math.exp(low), math.exp(high))
    assert (found.ratio, found.low, found.high) == pytest.approx(expected, rel=1e-4)


def test_each_budget_has_its_value_or_a_bound():
    faster = curves((3 * STEPS) ** -0.5, STEPS**-0.5, LUCK / 100)
    found = [faster.at_budget(index) for index in range(4)]
    assert [at.ratio for at in found] == [pytest.approx(3, rel=0.01)] * 2 + [None] * 2
    assert [format_ratio(at) for at in found[2:]] == ["at least 2.00", "at least 1.00"]
    slower = curves((STEPS / 20) ** -0.5, STEPS**-0.5, LUCK / 100)
    assert slower.overall() == Ratio(ratio=None, low=None, high=0.125)


def test_swapping_the_two_inverts_the_speedup_and_no_end_passes_the_budgets():
    draw = np.random.default_rng(0)
    for _ in range(50):
        own, base = draw.normal(size=(2, 4, 3)) - draw.uniform(0, 9, (2, 1, 1)) * np.c_[:4]
        one = ScoreCurves(STEPS, own, base, 10**9, 0.03).overall()
        other = ScoreCurves(STEPS, base, own, 10**9, 0.03).overall()
        ends = [one.low, one.ratio, one.high]
        inverted = [value and 1 / value for value in (other.high, other.ratio, other.low)]
        assert np.array(ends, float) == pytest.approx(np.array(inverted, float), 1e-4, nan_ok=True)
        known = [1 / 8, *filter(None, ends), 8]
        assert known == sorted(known)


def test_a_baseline_that_overfits_counts_with_its_best_budget():
    found = curves([2.5, 1.5, 0.5, 0.4], [3, 2, 1, 9], LUCK / 100)
    assert 1 < found.at_budget(1).ratio < 2
    assert found.overall().low > 1


def test_level_curves_give_no_ratio():
    assert curves([1] * 4, [1] * 4, 0 * LUCK).overall() == Ratio(ratio=None, low=None, high=None)


def test_time_divides_by_the_cost_of_a_step():
    own, base = Pace(steps=1, rounds=[4, 5, 8]), Pace(steps=1, rounds=[1, 2, 2])
    assert in_time(Ratio(ratio=3, low=2, high=None), own, base) == Ratio(
        ratio=1.2, low=0.25, high=None
    )
    assert in_time(Ratio(ratio=3, low=2, high=4), Pace(steps=1), base) is None


@pytest.mark.parametrize("name", ["1.5", "1.5, a tenth of the noise, a curve with a knee"])
def test_the_interval_covers_a_known_ratio(name):
    found = simulation.simulate(simulation.WORLDS[name], seeds=5, repeats=100)
    assert min(found["overall"], found["worst budget"]) >= 0.93
    assert 1.3 < found["low"] < 1.5 < found["high"] < 1.75


COSINE = "scheduler=custom scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingLR"


@pytest.mark.parametrize(
    ("words", "outcome", "reason"),
    [
        ("scheduler=wsd", {}, None),
        ("scheduler=cosine scheduler.final_factor=0.1", {}, None),
        ("scheduler=linear scheduler.final_factor=0.5", {}, "did not decay"),
        ("scheduler=wsd scheduler.decay_fraction=0", {}, "did not decay"),
        ("scheduler=linear scheduler.warmup_steps=100", {}, "did not decay"),
        ("scheduler=step scheduler.step_size=10", {}, "did not decay"),
        ("scheduler=constant", {}, "did not decay"),
        (COSINE, {}, None),
        (COSINE, {"optimizer_groups": [{"settings": {"lr": 0.02}}]}, "did not decay"),
        (f"{COSINE} +scheduler.T_max=20", {}, "did not decay"),
        ("scheduler=wsd", {"stopped": {"by": "clock"}}, "stopped by clock"),
        ("scheduler=wsd", {"best_step": 90}, "before the end of the decay"),
    ],
)
def test_what_counts_as_fully_decayed(project, words, outcome, reason):
    run = RunFolder(project)
    journal = Journal(run.journal_file)
    journal.log(100, {"train/lr": 0.01})
    journal.close()
    usual = {"status": "finished", "steps": 100, "best_step": 100, "stopped": {"by": "max_steps"}}
    result = Result(**usual | {"optimizer_groups": [{"settings": {"lr": 1.0}}]} | outcome)
    found = why_not_decayed(Composer().config(words.split()).scheduler, run, result)
    assert found is None if reason is None else reason in found


LAZY = '''
import time
import torch
from pipeline import OptimizerNeeds, OptimizerSpec, hookimpl

class EveryOther(torch.optim.SGD):
    """Plain descent that sits out every second step, slowly."""

    calls = 0

    def step(self, closure):
        self.calls += 1
        if self.calls % 2:
            return super().step(closure)
        time.sleep(0.01)
        return closure()

class Lazy(OptimizerSpec):
    needs = OptimizerNeeds()

    def build(self, params):
        return EveryOther(params, self.lr)

@hookimpl
def pipeline_components():
    return {"lazy": Lazy}
'''


@pytest.mark.tracked
def test_an_optimizer_that_skips_half_of_its_steps_is_half_as_fast(cli, project, shared_store):
    from mlflow import MlflowClient

    (project / "plugins").mkdir()
    (project / "plugins/lazy.py").write_text(LAZY)
    words = "plain:sgd lazy plain.momentum=0 optimizer.lr=0.01,0.1 scheduler=linear model=linear"
    words += " trainer.max_examples=1024,2048,4096 data.batch_size=128 hydra.launcher.n_jobs=1"
    outcome = cli("compare", *words.split(), "--trials=2", "--seeds=3", "-o", "c")
    assert outcome.code == 0, outcome
    record = json.loads((project / "c/comparison.json").read_text())
    found = record["speedups"]["lazy"]
    assert ComparisonResults(project / "c").speedups == {"lazy": found}
    assert found["ratio"] == pytest.approx(0.5, rel=0.15)
    assert found["low"] < 0.5 < found["high"] < 1
    assert [at["ratio"] is None for at in found["budgets"][::2]] == [True, False]
    assert "Speed-up of lazy over plain on digits: in steps 0." in outcome.out

    plain, lazy = record["experiments"][-1]["optimizers"].values()
    # It sleeps in half of its steps, so only the mean over the steps finds this much.
    assert lazy["pace"]["seconds_per_step"] > 0.004
    costs = plain["pace"]["seconds_per_step"] / lazy["pace"]["seconds_per_step"]
    assert found["time"]["ratio"] == pytest.approx(found["ratio"] * costs)
    winner = RunFolder(project / "c" / lazy["winner"]["folder"]).read_result()
    assert lazy["code"] == {"plugins/lazy.py": winner.code["plugins/lazy.py"]}

    client = MlflowClient(shared_store)
    assert client.get_run(record["run_id"]).info.status == "FINISHED"
    assert "report.html" in [file.path for file in client.list_artifacts(record["run_id"])]
    stage = client.get_run(json.loads((project / "c/seeds/sweep.json").read_text())["run_id"])
    assert stage.data.tags["mlflow.parentRunId"] == record["run_id"]
    parent = client.get_run(record["run_id"]).data
    assert parent.tags["verdict.lazy"] == record["verdicts"]["lazy"]
    assert parent.metrics["speedup/lazy/ratio"] == found["ratio"]
    assert parent.metrics["digits/4096 examples/lazy/test/loss"] == lazy["test"]["mean"]
    assert client.get_run(winner.run_id).data.tags["optimizer_label"] == "lazy"

    comparison = read_comparison(project / "c")
    sections = comparison_page(project / "c", comparison).sections
    charts = [c for s in sections for b in s.blocks for c in getattr(b, "charts", ())]
    curves = [chart for chart in charts if chart.x_label == "step"]
    assert len(curves) == 6
    assert all(len(line.points) > 1 for chart in curves for line in chart.lines)
    assert charts[0].title == "digits: the score against the budget"
    assert charts[0].lines[1].points[-1] == (winner.steps, lazy["test"]["mean"])

    comparison.experiments[0].optimizers["lazy"].why_no_speedup = "failed on a seed"
    add_speedups(comparison)
    assert comparison.speedups == {}
    assert sentences(comparison) == [
        "lazy has no speed-up on digits: at 1,024 examples, lazy failed on a seed."
    ]
