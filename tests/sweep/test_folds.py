"""Folds are repeats of one point, as seeds are."""

import statistics


def test_a_grid_trains_every_fold_and_ranks_their_mean(cli, sweep):
    done = cli(*sweep.stacked("data.folds=2", "optimizer.lr=0.0001,0.01"))
    assert done.code == 0, done
    assert [trial["settings"] for trial in sweep.summary["trials"]] == [
        {"optimizer.lr": rate, "data.fold": fold} for rate in (0.0001, 0.01) for fold in (0, 1)
    ]
    losses = [sweep.result(trial)["objective"] for trial in range(4)]
    assert [(row["settings"], row["mean"]) for row in sweep.summary["ranking"]] == [
        ({"optimizer.lr": 0.01}, statistics.fmean(losses[2:])),
        ({"optimizer.lr": 0.0001}, statistics.fmean(losses[:2])),
    ]
    assert " folds " in done.out
    constant = [sweep.result(n)["baselines"]["constant"]["validation"]["loss"] for n in (2, 3)]
    assert f"baseline   constant {statistics.fmean(constant):.4f}" in done.out
    assert "does not beat" not in done.err
    assert "0 of 4 trial(s) to run" in cli("resume", "sweep").out
    alone = ["data.folds=2", "data.fold=1", "optimizer.lr=0.01", "hydra.run.dir=alone"]
    alone += ["trainer=stacked", "monitor=[]"]
    assert cli("train", *sweep.quick, *alone).code == 0
    sweep.assert_equal(3, "alone")


def test_a_search_optimises_the_mean_of_folds_and_prunes_them_together(cli, sweep):
    search = ["hydra/sweeper=search", "hydra.launcher.n_jobs=1", "hydra.sweeper.n_trials=1"]
    pruning = ["hydra.sweeper.pruner=halving", "eval.validation.every_n_steps=2", "data.folds=2"]
    assert cli(*sweep.command(*search, *pruning, "optimizer.lr=interval(0.01,0.02)")).code == 0
    poor = cli(*sweep.stacked("hydra.sweep.dir=poor", "optimizer=sgd", "optimizer.lr=1e-9"))
    assert "the winner does not beat the constant baseline" in poor.err
    worse = ["hydra.sweeper.n_trials=2", "optimizer.lr=interval(1e-6,1e-5)"]
    assert cli("resume", "sweep", *worse).code == 0
    assert sweep.statuses == ["finished", "finished", "pruned", "pruned"]
    assert [trial["settings"]["data.fold"] for trial in sweep.summary["trials"]] == [0, 1, 0, 1]
    assert "first repeat" in sweep.result(3)["stopped"]["reason"]
    losses = [sweep.result(trial)["objective"] for trial in (0, 1)]
    assert sweep.summary["objective"] == statistics.fmean(losses)
