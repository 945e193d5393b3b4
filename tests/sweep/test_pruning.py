from types import SimpleNamespace

import numpy as np
import optuna
import pytest

from pipeline.core.plugin.monitor import EvalReport
from pipeline.sweep.pruning import PrunerSpec


def evaluations_survived(folder, rule, point, curve, seed=0, judged_seed=None):
    stops = []
    context = SimpleNamespace(
        config=SimpleNamespace(objective="validation/accuracy", seed=seed),
        direction=lambda key: "max",
        total_steps=len(curve),
        stop=stops.append,
    )
    options = {"prune_after": 2, "reduction_factor": 3, "judged_seed": judged_seed}
    spec, state = PrunerSpec(rule=rule, folder=folder, point=str(point), **options), None
    for step, value in enumerate(curve, 1):
        pruner = spec.build(context)  # As if resumed before each evaluation.
        if state:
            pruner.load_state_dict(state)
        pruner.on_evaluation(EvalReport("validation", step, 0, {"accuracy": value}))
        state = pruner.state_dict()
        if stops:
            break
    return step


def test_halving_stops_the_trials_that_optunas_does(tmp_path):
    curves = np.random.default_rng(0).random((30, 20)).cumsum(axis=1).tolist()
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=2, reduction_factor=3)
    study, expected = optuna.create_study(direction="maximize", pruner=pruner), []
    for curve in curves:
        trial = study.ask()
        for step, value in enumerate(curve, 1):
            trial.report(value, step)
            if trial.should_prune():
                break
        expected.append(step)
    assert {2, 6, 20} <= set(expected)
    for _ in range(2):  # A trial that is replayed gets its old verdict.
        survived = [evaluations_survived(tmp_path, "halving", *item) for item in enumerate(curves)]
        assert survived == expected


@pytest.mark.parametrize(("curve", "survived"), [([1] * 5, 2), ([9] * 5, 5), ([5, 0, 0, 0, 0], 4)])
def test_the_median_rule_compares_the_best_value_so_far(tmp_path, curve, survived):
    for slope in (1, 1.5, 2):
        assert evaluations_survived(tmp_path, "median", slope, slope * np.arange(1, 6)) == 5
    assert evaluations_survived(tmp_path, "median", "new", curve) == survived


def test_a_points_seeds_share_one_fate(tmp_path):
    def survived(point, seed, value):
        return evaluations_survived(tmp_path, "halving", point, [value] * 5, seed, judged_seed=0)

    assert [survived("good", 0, 0.9), survived("good", 1, 0.1)] == [5, 5]
    assert [survived("poor", 0, 0.5), survived("poor", 1, 1.0)] == [2, 1]
