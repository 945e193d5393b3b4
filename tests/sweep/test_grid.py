import shlex
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pipeline.core.config.compose import Composer
from pipeline.sweep import driver
from pipeline.sweep.driver import write_report
from pipeline.sweep.start import preview_sweep, run_points


def test_a_grid_is_ranked_tracked_and_reproduced(cli, sweep, children, monkeypatch):
    monkeypatch.setattr(driver, "write_report", write_report)
    axes = ["optimizer=sgd,adamw", "seed=0,1", "model.dropout=0.1", "tracking.run_name=both"]
    done = cli(*sweep.command(*axes, "exporter=[torch]", "hydra.launcher.n_jobs=2"))
    assert (done.code, done.err) == (0, "")

    losses = [sweep.result(trial)["objective"] for trial in range(4)]
    expected = [("sgd", losses[:2]), ("adamw", losses[2:])]
    expected.sort(key=lambda point: sum(point[1]))
    ranking = [(row["settings"], row["mean"], row["sd"]) for row in sweep.summary["ranking"]]
    assert ranking == [
        ({"optimizer": name}, statistics.fmean(seeds), statistics.stdev(seeds))
        for name, seeds in expected
    ]
    assert f"{ranking[0][1]:.4f} ± {ranking[0][2]:.4f}" in done.out

    winner = losses.index(min(expected[0][1]))
    assert sweep.summary["winner"] == str(winner)
    assert [trial for trial in range(4) if sweep.result(trial)["exports"]] == [winner]

    parent, runs = children(sweep)
    assert (parent.run_name, parent.status) == ("both", "FINISHED")
    assert runs == [(f"optimizer={o} seed={s}", "FINISHED") for o in ("adamw", "sgd") for s in "01"]

    assert "optimizer" in (sweep.path / "report.html").read_text()

    # No trial saw what another left in the plugin's module.
    assert {(sweep.path / f"{n}/starts").read_text() for n in range(4)} == {"0 1 1\n"}
    assert sweep.summary["reproduce"] in done.out
    words = shlex.split(sweep.summary["reproduce"])[1:]
    assert cli(*words, "~exporter.torch", "hydra.run.dir=alone").code == 0
    sweep.assert_equal(winner, "alone")


def test_failures_are_recorded_and_the_rest_go_on(cli, sweep, children):
    done = cli(
        *sweep.command("trainer=lightning", "monitor.trap.does=raise,diverge,segfault,oom,nothing")
    )
    assert done.code == 1
    assert sweep.statuses == ["failed"] * 4 + ["finished"]
    listed = done.out.partition("4 of 5 trials failed:")[2]
    for trial, cause in enumerate(
        ["a fault of the user's", "diverged", "SIGSEGV", "out of memory"]
    ):
        assert cause.lower() in sweep.result(trial)["error"].lower()
        assert cause.lower() in listed.lower()
    assert "trap.py" in (sweep.path / "0/output.log").read_text()
    assert "trap.py" in (sweep.path / "2/output.log").read_text()
    assert sorted(status for _, status in children(sweep)[1]) == ["FAILED"] * 4 + ["FINISHED"]

    sweep.mend()
    assert cli("resume", "sweep").code == 0
    for trial in range(4):
        sweep.assert_equal(trial, sweep.path / "4")


def test_a_trial_that_fails_before_it_begins_is_recorded_and_retried(cli, sweep, project):
    (project / "brittle.py").write_text(
        "import ctypes, pathlib, torch\n"
        "def network(crashes):\n"
        "    if crashes and not pathlib.Path('mended').exists():\n"
        "        ctypes.string_at(0)\n"
        "    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))\n"
    )
    model = ["model=custom", "model._target_=brittle.network", "+model.crashes=true,false"]
    assert cli(*[word for word in sweep.command(*model) if "hidden" not in word]).code == 1
    assert sweep.statuses == ["failed", "finished"]
    assert "SIGSEGV" in sweep.result(0)["error"]
    sweep.mend()
    assert cli("resume", "sweep").code == 0
    sweep.assert_equal(0, sweep.path / "1")


MISTAKES = [
    ("optimizer.lr=0.1,-1", "at the point optimizer.lr=-1"),
    ("optimizer=sgd,adagard", "Did you mean 'adagrad'?"),
    ("optimizer.lrr=0.1,1", "Did you mean 'optimizer.lr'?"),
    ("optimizer=adam,adamw optimizer.momentum=0.5", "a key of optimizer=sgd"),
    ("optimizer=adamw,sgd optimizer.momentum=0.5,-1", "optimizer=sgd optimizer.momentum=-1"),
    ("optimizer=sgd,lbfgs trainer.accumulate_grad_batches=2", "at the point optimizer=lbfgs"),
    ("objective=validation/loss,validation/nope", "validation/nope"),
    ("data.test=0.1,missing.npz", "missing.npz"),
    ("optimizer.lr=interval(0,1)", "hydra/sweeper=search"),
    ("seed=range(3,3)", "has no values"),
    ("seed=range(0,1000000000)", "the limit is 100,000"),
    ("seed=0,1 hydra.launcher.n_jobs=many", "hydra.launcher.n_jobs"),
    ("seed=0,1 hydra.sweeper.export=best", "hydra.sweeper.export"),
    ("seed=0,1 hydra.sweep.subdir=same", "${hydra.job.num}"),
    ("seed=0,1 hydra.sweep.subdir=../out", "not a folder within"),
    ("seed=0,1 hydra.job.chdir=true", "hydra.job.chdir"),
]


def test_a_mistake_anywhere_is_reported_before_anything_trains(cli, sweep):
    for overrides, message in MISTAKES:
        done = cli(*sweep.command(*overrides.split()))
        assert (done.code, message in done.err) == (2, True), (overrides, done)
        assert not sweep.path.exists(), overrides


def test_a_rerun_trains_only_the_new_points(cli, sweep, project, children):
    (project / "conf").mkdir()
    (project / "conf/config.yaml").write_text("data: {batch_size: 64}")
    assert cli(*sweep.command("optimizer.lr=0.01")).code == 0
    before = sweep.files(0)
    # The first trial had seed 0 without saying so.
    assert cli(*sweep.command("optimizer.lr=0.1,1e-2", "seed=0")).code == 0
    assert sweep.files(0) == before
    assert sweep.statuses == ["finished"] * 2
    assert len(sweep.summary["ranking"]) == len(children(sweep)[1]) == 2

    refused = cli("resume", "sweep", "model.dropout=0.5")
    assert (refused.code, "keeps its settings" in refused.err) == (2, True)
    (project / "conf/config.yaml").write_text("data: {batch_size: 32}")
    refused = cli(*sweep.command("optimizer.lr=0.1,0.2", "seed=0"))
    assert (refused.code, "has been edited" in refused.err) == (2, True)
    assert sweep.statuses == ["finished"] * 2


def test_data_is_loaded_once_and_hydras_job_features_work(cli, sweep, project):
    (project / "extras.py").write_text(
        "import os, torch\n"
        "from hydra.experimental.callback import Callback\n"
        "def note(text):\n"
        "    with open('notes', 'a') as file:\n"
        "        print(text, file=file)\n"
        "def rows():\n"
        "    note('loaded')\n"
        "    return torch.utils.data.TensorDataset(torch.randn(99, 4), torch.arange(99) % 2)\n"
        "class Notes(Callback):\n"
        "    def on_job_start(self, config, **_):\n"
        "        self.given = os.environ['GIVEN']\n"
        "    def on_job_end(self, config, job_return, **_):\n"
        "        note(f'{self.given} {job_return.return_value}')\n"
        "    def on_multirun_end(self, config, **_):\n"
        "        note('end')\n"
    )
    done = cli(
        *sweep.command("data=custom", "data._target_=extras.rows", "+hydra.job.env_set.GIVEN=yes"),
        "+hydra.callbacks.notes._target_=extras.Notes",
        "hydra.sweep.subdir=seed-${seed}",
        "hydra.launcher.n_jobs=1",
        "+hydra.sweeper.params={seed:'4,5'}",
    )
    assert done.code == 0, done
    ends = [f"yes {sweep.result(f'seed-{seed}')['objective']}" for seed in (4, 5)]
    assert Path("notes").read_text().splitlines() == ["loaded", *ends, "end"]


@pytest.mark.service
def test_two_configs_on_two_ranks_are_two_runs(cli, sweep, children):
    assert cli(*sweep.command("seed=0,1", "trainer.devices=2")).code == 0
    assert children(sweep)[1] == [("seed=0", "FINISHED"), ("seed=1", "FINISHED")]
    assert len(list(sweep.path.parent.rglob("model.safetensors"))) == 2
    assert sweep.starts(0) == sweep.starts(1) == [0]
    assert "cpu x 2" in (sweep.path / "0/output.log").read_text()


def test_a_list_of_points_returns_failures_as_results(sweep):
    points = [["monitor.trap.does=raise"], ["seed=1"]]
    for _ in range(2):
        trials = run_points(Composer(), points, sweep.path, sweep.quick)
        assert [trial.status for trial in trials] == ["failed", "finished"]
    assert sweep.starts(0) == sweep.starts(1) == [0]


def test_glob_expands_a_group(project):
    configs = preview_sweep(Composer(), ["optimizer=glob(adam*)"], project / "sweep").configs
    assert [config.optimizer.name for config in configs] == ["adam", "adamw"]


def test_a_large_grid_is_checked_by_a_sample_and_composed_in_chunks(cli, sweep, monkeypatch):
    monkeypatch.setattr("pipeline.sweep.grid.CHUNK", 1)
    refused = cli(*sweep.command("optimizer.lr=0.1,0.2,-1", "seed=range(99)"))
    assert "Checking a sample of the 297 points" in refused.out
    assert (refused.code, "optimizer.lr=-1" in refused.err) == (2, True)
    assert not sweep.path.exists()

    # The last point is a mistake, though each of its values works in another.
    done = cli(
        *sweep.stacked("objective=train/loss,validation/accuracy", "eval=[validation],[test]")
    )
    assert (done.code, sweep.statuses) == (1, ["finished"] * 3)
    assert "skipping a point. objective" in done.err


def test_parents_that_would_hold_out_different_rows_are_never_ranked(cli, sweep, monkeypatch):
    values = np.random.default_rng(0).normal(size=(170, 4))
    frame = pd.DataFrame(values[:, :3], columns=list("abc")).assign(y=values[:, 3] > 0)
    frame[:100].to_csv("t.csv", index=False)
    table = ["data=table", "data.path=t.csv", "data.target=y", "model.hidden=[4]"]
    table += ["trainer=stacked", "trainer.max_steps=2", "exporter=[]", "baseline=none"]
    assert cli("train", *table, "hydra.run.dir=jan").code == 0
    frame[:130].to_csv("t.csv", index=False)
    frame[130:150].to_csv("v.csv", index=False)
    frame[150:].to_csv("e.csv", index=False)

    def swept(folder, sources, *more):
        place = f"hydra.sweep.dir={folder}"
        return cli("train", "-m", *table, place, f"model.init_from={sources}", *more)

    refused = swept("both", "null,jan")
    assert (refused.code, "null and jan would be scored on different" in refused.err) == (2, True)
    assert not Path("both").exists()
    assert swept("files", "null,jan", "data.validation=v.csv", "data.test=e.csv").code == 0
    assert swept("extended", "null").code == 0
    assert swept("extended", "jan").code == 2

    # On a cluster, the data may be out of reach until the trials have run.
    monkeypatch.setattr(driver, "check_splits", lambda *_: None)
    late = swept("extended", "jan")
    assert (late.code, "were scored on different rows" in late.err) == (1, True)


def test_a_key_is_swept_only_for_the_choices_that_have_it(cli, sweep):
    swept = ["optimizer=adamw,sgd", "optimizer.momentum=0.1,0.5", "optimizer.nesterov=true"]
    done = cli(*sweep.stacked(*swept, "trainer.max_steps=1"))
    assert done.code == 0, done
    assert "optimizer.momentum is set only with optimizer=sgd." in done.out
    assert cli("resume", "sweep", "optimizer.momentum=0.1,0.5,0.9").code == 0
    with_sgd = {"optimizer": "sgd", "optimizer.nesterov": True}
    assert [trial["settings"] for trial in sweep.summary["trials"]] == [
        {"optimizer": "adamw"},
        *(with_sgd | {"optimizer.momentum": value} for value in (0.1, 0.5, 0.9)),
    ]
