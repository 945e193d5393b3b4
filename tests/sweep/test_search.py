import statistics

import pytest

from pipeline.store.folder import RunFolder

SEARCH = ["hydra/sweeper=search", "hydra.launcher.n_jobs=1"]
RATES = "optimizer.lr=tag(log,interval(1e-4,1e-1))"


def test_a_search_optimises_the_mean_of_seeds_and_its_budget_can_be_raised(cli, sweep, project):
    (project / "experiments").mkdir()
    (project / "experiments/tune.yaml").write_text(
        "defaults:\n"
        "  - override /hydra/sweeper: search\n"
        "hydra:\n"
        "  sweeper:\n"
        "    n_trials: 1\n"
        "    n_seeds: 2\n"
        "    params:\n"
        "      optimizer.lr: tag(log, interval(1e-4, 1e-1))\n"
        "      data.batch_size: range(16, 65, 16)\n"
    )
    done = cli(*sweep.command("experiment=tune", "optimizer=choice(sgd,adamw)"))
    assert done.code == 0, done
    first = sweep.summary["trials"]
    assert [trial["settings"]["seed"] for trial in first] == [0, 1]

    assert cli("resume", "sweep", "hydra.sweeper.n_trials=2").code == 0
    assert cli("resume", "sweep").code == 0
    assert [t["overrides"] for t in sweep.summary["trials"][:2]] == [t["overrides"] for t in first]
    assert [sweep.starts(trial) for trial in range(4)] == [[0]] * 4
    stored = (RunFolder(sweep.path / str(trial)).read_settings() for trial in range(4))
    assert all(settings["data"]["batch_size"] in (16, 32, 48, 64) for settings in stored)
    losses = [trial["objective"] for trial in sweep.summary["trials"]]
    assert len(losses) == 4
    assert sweep.summary["objective"] == min(statistics.fmean(losses[n : n + 2]) for n in (0, 2))

    other = cli(*sweep.command("experiment=tune", "model.dropout=0.5"))
    assert (other.code, "a search with other settings" in other.err) == (2, True)


@pytest.mark.parametrize(("faults", "code"), [("raise,nothing", 0), ("raise,oom", 1)])
def test_a_search_fails_only_when_no_trial_finished(cli, sweep, faults, code):
    done = cli(*sweep.command(*SEARCH, f"monitor.trap.does={faults}"))
    assert done.code == code
    assert "Every point of the space has been tried" in done.out
    assert len(sweep.statuses) == 2


def test_trials_that_lag_are_pruned_as_they_train(cli, sweep, children):
    pruning = ["hydra.sweeper.pruner=halving", "eval.validation.every_n_steps=2"]
    space = [RATES, "hydra.sweeper.sampler=quasi_random", "hydra.sweeper.n_trials=4"]
    done = cli(*sweep.command(*SEARCH, *pruning, *space))
    assert done.code == 0

    # After so few steps a higher rate is ahead, so a trial lives only if its rate is a record.
    rates = [trial["settings"]["optimizer.lr"] for trial in sweep.summary["trials"]]
    lives = [rate == max(rates[: n + 1]) for n, rate in enumerate(rates)]
    assert not all(lives)
    assert sweep.statuses == ["finished" if alive else "pruned" for alive in lives]
    assert [sweep.result(n)["steps"] for n in range(4)] == [12 if alive else 4 for alive in lives]
    assert len(sweep.summary["ranking"]) == sum(lives)
    assert [status for _, status in children(sweep)[1]].count("FINISHED") == sum(lives)


MISTAKES = [
    ("seed=0,1", "nothing to search"),
    ("optimizer.lr=interval(-1,1)", "optimizer.lr"),
    ("optimizer.lr=tag(log,interval(0,1))", "ends above 0"),
    ("optimizer.lr=interval(1,0.1)", "the lower one first"),
    ("optimizer=choice(sgd,nope)", "nope"),
    (f"{RATES} seed=0,1 hydra.sweeper.n_seeds=2", "not both"),
    (f"{RATES} hydra.sweeper.sampler=tep", "tpe"),
]


def test_a_mistake_in_the_space_is_reported_first(cli, sweep):
    for overrides, message in MISTAKES:
        done = cli(*sweep.command(*SEARCH, *overrides.split()))
        assert (done.code, message in done.err) == (2, True), (overrides, done)
        assert not sweep.path.exists(), overrides


def test_a_key_is_drawn_only_for_the_choices_that_have_it(cli, sweep):
    space = [*SEARCH, "optimizer=adamw,sgd", "trainer.max_steps=1", "monitor=[]"]
    assert cli(*sweep.command(*space, "optimizer.momentum=interval(-1,0.5)")).code == 2
    assert cli(*sweep.command(*space, "optimizer.momentun=interval(0,0.5)")).code == 2
    options = ["hydra.sweeper.n_trials=2", "hydra.sweeper.n_startup_trials=2"]
    assert cli(*sweep.command(*space, "optimizer.momentum=0.1,0.2,0.3", *options)).code == 0
    done = cli("resume", "sweep", "hydra.sweeper.n_trials=9")
    assert (done.code, "skipping" in done.err) == (0, False)
    assert "Every point of the space has been tried" in done.out
    settings = [trial["settings"] for trial in sweep.summary["trials"]]
    points = [(each["optimizer"], each.get("optimizer.momentum", 0)) for each in settings]
    assert sorted(points) == [("adamw", 0), ("sgd", 0.1), ("sgd", 0.2), ("sgd", 0.3)]
