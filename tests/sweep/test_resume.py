import shutil
import signal
from pathlib import Path

import psutil
import pytest

from pipeline.core.config.compose import Composer
from pipeline.core.errors import UserError
from pipeline.sweep.start import run_points

EDITOR = """
import shutil
from pipeline import hookimpl

@hookimpl
def pipeline_run_finished(context):
    shutil.copy("b.csv", "a.csv")
"""


def test_a_stopped_sweep_leaves_no_worker_and_resumes_exactly(cli, spawn, sweep, children):
    trap = ["monitor.trap.does=await_signal", "monitor.trap.seeds=[1,2]"]
    shared = ["trainer=lightning", "model.dropout=0.2", "checkpoint.every_n_steps=4"]
    command = spawn(*sweep.command("seed=0,1,2,3", "hydra.launcher.n_jobs=2", *trap, *shared))
    command.wait_until(lambda: sweep.is_waiting(1) and sweep.is_waiting(2))
    busy = cli("resume", "sweep")
    assert (busy.code, "in use by another process" in busy.err) == (2, True)

    family = psutil.Process(command.pid).children(recursive=True)
    assert sweep.process(1) in family
    command.send(signal.SIGINT)
    assert command.wait() == 130
    sweep.await_end(family)
    assert "pipeline resume sweep" in command.output
    assert sweep.statuses == ["finished", "interrupted", "interrupted", "pending"]

    sweep.mend()
    finished = sweep.files(0)
    assert cli("resume", "sweep").code == 0
    assert sweep.files(0) == finished
    assert [sweep.starts(n) for n in range(4)] == [[0], [0, 5], [0, 5], [0]]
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
    assert command.wait() == -9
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


def test_a_grid_is_extended_only_on_the_same_data_config_and_code(cli, sweep, project):
    table = write_table(project, 60)
    shutil.copy("rows.csv", "extra.csv")
    assert cli(*sweep.command(*table, "+eval.extra.path=extra.csv", "seed=range(1)")).code == 0
    for name, added, message in [
        ("rows.csv", "\n1,1", "The data has changed"),
        ("extra.csv", "\n1,1", "changed since sweep began (extra.csv)"),
        ("plugins/trap.py", "STARTS.append(0)", "plugins/trap.py changed since"),
    ]:
        before, text = sweep.summary, Path(name).read_text()
        Path(name).write_text(text + added)
        refused = cli("resume", "sweep", "seed=0,1")
        assert (refused.code, message in refused.err) == (2, True), refused
        assert sweep.summary == before
        Path(name).write_text(text)

    Path("conf").mkdir()
    Path("conf/config.yaml").write_text("data: {batch_size: 32}")
    refused = cli("resume", "sweep", "seed=0,1")
    assert (refused.code, "has been edited" in refused.err) == (2, True)
    assert not (sweep.path / "1").exists()
    assert cli("resume", "sweep").code == 0  # It has nothing left to train.

    Path("conf/config.yaml").unlink()
    with Path("plugins/trap.py").open("a") as file:
        file.write("# Edited.\n")
    assert cli("resume", "sweep", "seed=0,1").code == 0
    assert sweep.statuses == ["finished"] * 2


def test_a_search_is_not_extended_on_changed_data(cli, sweep, project):
    search = ["hydra/sweeper=search", "optimizer.lr=interval(0,1)", "hydra.sweeper.n_trials=1"]
    assert cli(*sweep.stacked(*write_table(project, 60), *search)).code == 0
    before = sweep.summary
    write_table(project, 61)
    refused = cli("resume", "sweep", "hydra.sweeper.n_trials=2")
    assert (refused.code, "The data has changed" in refused.err) == (2, True)
    assert sweep.summary == before


def test_a_file_that_changes_while_a_sweep_runs_fails_it(cli, sweep, project):
    table = write_table(project, 60)
    for name, end in {"a.csv": "", "b.csv": "\n1,1"}.items():
        (project / name).write_text((project / "rows.csv").read_text() + end)
    assert cli(*sweep.stacked(*table, "+eval.extra.path=a.csv,b.csv")).code == 0

    shutil.rmtree(sweep.path)
    (project / "plugins/editor.py").write_text(EDITOR)
    axes = ["+eval.extra.path=a.csv", "seed=0,1", "hydra.launcher.n_jobs=1"]
    outcome = cli(*sweep.command(*table, *axes))
    assert (outcome.code, "different rows for `eval.extra`" in outcome.err) == (1, True)
    assert "different rows" in sweep.summary["error"]


def test_data_that_augments_by_its_own_generator_is_not_taken_for_changed(cli, sweep, project):
    (project / "noisy.py").write_text(
        "import numpy\n"
        "def rows():\n"
        "    noise = numpy.random.default_rng().random((60, 2), 'float32')\n"
        "    return [(row, number % 2) for number, row in enumerate(noise)]\n"
    )
    assert cli(*sweep.command("data=custom", "data._target_=noisy.rows", "seed=range(1)")).code == 0
    extended = cli("resume", "sweep", "seed=0,1")
    assert (extended.code, "other rows on each load" in extended.err) == (0, True)
    assert sweep.statuses == ["finished"] * 2


def test_a_changed_variable_refuses_a_rerun_and_is_recorded_by_a_resume(cli, sweep, monkeypatch):
    monkeypatch.setenv("KIND", "wide")
    tag = "+tracking.tags.kind=${oc.env:KIND}"
    assert cli(*sweep.command(tag, "seed=range(1)")).code == 0
    monkeypatch.setenv("KIND", "narrow")
    refused = cli(*sweep.command(tag, "seed=0,1"))
    assert (refused.code, "its value has changed since sweep began" in refused.err) == (2, True)
    assert cli("resume", "sweep", "seed=0,1").code == 0
    assert "tracking.tags.kind.checksum" in cli("diff", "sweep/0", "sweep/1").out
    assert cli("resume", "sweep/0", "trainer.max_steps=13").code == 0
    keys = [change["key"] for change in sweep.result(0)["changes"]]
    assert keys == ["trainer.max_steps", "tracking.tags.kind.checksum"]


def test_a_trials_log_holds_no_secret(cli, sweep, project, monkeypatch):
    monkeypatch.setenv("TABLE", "rows.csv")
    monkeypatch.setenv("WORDS", "a fault of the user")
    _, _, target = write_table(project, 60)
    secrets = ["data.path=${oc.env:TABLE}", "+tracking.tags.words=${oc.env:WORDS}"]
    assert cli(*sweep.command("data=table", target, *secrets, "monitor.trap.does=raise")).code == 1
    log = (sweep.path / "0/output.log").read_text()
    assert "data   ${oc.env:TABLE};" in log
    assert "ValueError: ${oc.env:WORDS}'s" in log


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


def test_different_losses_need_an_objective_that_they_share(cli, sweep):
    losses = ["trainer=stacked", "model.loss=torch.nn.CrossEntropyLoss,torch.nn.MultiMarginLoss"]
    refused = cli(*sweep.command(*losses))
    assert (refused.code, "cannot be ranked" in refused.err) == (2, True)
    assert not sweep.path.exists()
    assert cli(*sweep.stacked(*losses, "objective=validation/accuracy")).code == 0


def test_the_hints_and_the_reproduce_line_can_be_pasted(cli, sweep):
    net = "from torch import nn\ndef Net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    Path("net.py").write_text(net)
    own = ["model=custom", "model._target_='net.Net'", "trainer=stacked", "exporter=[]"]
    command = ["train", "-m", *own, "trainer.max_steps=2", "hydra.sweep.dir=sweep"]
    assert cli(*command, "seed=range(1)").code == 0
    assert """ "model._target_='net.Net'" """ in sweep.summary["reproduce"]

    Path("net.py").write_text(net.replace("64, 10", "64, 10, bias=False"))
    hint = "pipeline resume sweep seed=0,1,2 --changed-code"
    assert hint in cli("resume", "sweep", "seed=0,1,2").err
    assert hint in cli(*command, "seed=0,1,2").err
    other = [*command, "seed=0", "optimizer.lr=0.5"]
    assert "`pipeline resume sweep --changed-code`, and then repeat" in cli(*other).err
    assert cli("resume", "sweep", "--changed-code").code == 0
    assert cli(*other).code == 0
