import signal

import psutil
import pytest

from pipeline.config.compose import Composer
from pipeline.errors import UserError
from pipeline.sweep.start import run_points


@pytest.mark.parametrize(
    ("number", "code", "resumed_at"), [(signal.SIGINT, 130, 5), (signal.SIGKILL, -9, 4)]
)
def test_a_stopped_sweep_leaves_no_worker_and_resumes_exactly(
    cli, spawn, sweep, children, number, code, resumed_at
):
    trap = ["monitor.trap.does=await_signal", "monitor.trap.seeds=[1,2]"]
    shared = ["model.dropout=0.2", "checkpoint.every_n_steps=4"]
    command = spawn(*sweep.command("seed=0,1,2,3", "hydra.launcher.n_jobs=2", *trap, *shared))
    command.wait_until(lambda: sweep.is_waiting(1) and sweep.is_waiting(2))
    busy = cli("resume", "sweep")
    assert (busy.code, "in use by another process" in busy.err) == (2, True)

    family = psutil.Process(command.pid).children(recursive=True)
    assert sweep.process(1) in family
    command.send(number)
    assert command.wait() == code
    sweep.await_end(family)
    if number == signal.SIGINT:
        assert "pipeline resume sweep" in command.output
        assert sweep.statuses == ["finished", "interrupted", "interrupted", "pending"]

    sweep.mend()
    finished = sweep.files(0)
    assert cli("resume", "sweep").code == 0
    assert sweep.files(0) == finished
    assert [sweep.starts(n) for n in range(4)] == [[0], [0, resumed_at], [0, resumed_at], [0]]
    assert children(sweep)[1] == [(f"seed={seed}", "FINISHED") for seed in range(4)]
    assert cli("train", *sweep.quick, *shared, "seed=1", "hydra.run.dir=alone").code == 0
    sweep.assert_equal(1, "alone")


def test_a_killed_search_goes_on_from_its_checkpoints_after_a_sync(cli, spawn, sweep, children):
    search = ["hydra/sweeper=search", "hydra.sweeper.n_trials=2", "hydra.launcher.n_jobs=2"]
    shared = ["optimizer.lr=interval(0.001,0.1)", "checkpoint.every_n_steps=4"]
    command = spawn(*sweep.command(*search, *shared, "monitor.trap.does=await_signal"))
    command.wait_until(lambda: sweep.is_waiting(0) and sweep.is_waiting(1))
    family = psutil.Process(command.pid).children(recursive=True)
    command.send(signal.SIGKILL)
    sweep.await_end(family)
    assert cli("sync", "sweep").code == 0
    assert [sweep.result(n)["failure_kind"] for n in (0, 1)] == ["killed"] * 2

    sweep.mend()
    assert cli("resume", "sweep").code == 0
    assert sweep.statuses == ["finished"] * 2
    assert sweep.starts(0) == sweep.starts(1) == [0, 4]
    assert [status for _, status in children(sweep)[1]] == ["FINISHED"] * 2


def write_table(project, rows):
    lines = [f"{n % 7},{n % 2}" for n in range(rows)]
    (project / "rows.csv").write_text("\n".join(["x,y", *lines]))
    return ["data=table", "data.path=rows.csv", "data.target=y"]


@pytest.mark.parametrize(
    ("start", "extend"),
    [
        ("seed=0,1", "seed=0,1,2"),
        (
            "hydra/sweeper=search seed=0 optimizer.lr=interval(0,1) hydra.sweeper.n_trials=1",
            "hydra.sweeper.n_trials=2",
        ),
    ],
)
def test_a_sweep_is_not_extended_on_changed_data(cli, sweep, project, start, extend):
    assert cli(*sweep.command(*write_table(project, 60), *start.split())).code == 0
    before = sweep.summary
    write_table(project, 61)
    refused = cli("resume", "sweep", extend)
    assert (refused.code, "The data has changed" in refused.err) == (2, True)
    assert sweep.summary == before
    write_table(project, 60)
    assert cli("resume", "sweep", extend).code == 0
    assert len(sweep.statuses) == len(before["trials"]) + 1


def test_a_finished_list_of_points_refuses_changed_data(sweep, project):
    overrides = [*sweep.quick, *write_table(project, 60)]
    run_points(Composer(), [["seed=1"]], sweep.path, overrides)
    write_table(project, 61)
    with pytest.raises(UserError, match="The data has changed"):
        run_points(Composer(), [["seed=1"]], sweep.path, overrides)


def test_a_moved_project_resumes_and_keeps_no_secret(
    cli, sweep, project, monkeypatch, tmp_path_factory
):
    monkeypatch.setenv("TOKEN", "s3cret-token")
    typed = "+tracking.tags.feed='https://ann:s3cret-word@127.0.0.1/feed'"
    tags = ["+tracking.tags.token=${oc.env:TOKEN}", "+tracking.tags.lake='abfss://sales@lake/x'"]
    axes = [*write_table(project, 60), "monitor.trap.does=raise,nothing"]
    assert cli(*sweep.command(*axes, *tags, typed)).code == 1
    assert set(tags) < set(sweep.summary["overrides"])

    sweep.mend()
    moved = tmp_path_factory.mktemp("elsewhere") / "project"
    project.rename(moved)
    monkeypatch.chdir(moved)
    sweep.path = moved / "sweep"
    refused = cli("resume", "sweep")
    assert (refused.code, "Give that override again" in refused.err) == (2, True)
    done = cli("resume", "sweep", typed)
    assert (done.code, "edited" in done.err) == (0, False), done
    sweep.assert_equal(0, sweep.path / "1")
    assert not project.exists()
    project.mkdir()
    files = [file for file in sweep.path.rglob("*") if file.is_file()]
    assert [file for file in files if b"s3cret" in file.read_bytes()] == []
