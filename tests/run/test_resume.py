import contextlib
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
from faults import plan_fault
from mlflow import MlflowClient
from plain_training import assert_same_run, save_rows

import pipeline

# 81 training rows make 11 batches, and so 4 updates an epoch with a short last one.
AWKWARD = [
    *("data.batch_size=8", "trainer.accumulate_grad_batches=3", "model.hidden=[16]"),
    *("model.dropout=0.2", "model.batch_norm=true", "optimizer.lr=0.05"),
    *("tracking.log_every_n_steps=3", "checkpoint.every_n_steps=5", "trainer.max_epochs=5"),
    *("monitor=[early_stopping,phase,fault]", "monitor.phase.minibatches_per_phase=7"),
    *("monitor.early_stopping.patience=4", "baseline=none"),
]


@pytest.fixture
def options(project):
    plan_fault("never", "raise")
    return [*save_rows(), *AWKWARD]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A project with the unbroken run `whole`, and the same run `cut`, which failed at step 12."""
    with contextlib.chdir(tmp_path_factory.mktemp("shared")):
        options = [*save_rows(), *AWKWARD]
        plan_fault(12, "raise")
        with pytest.raises(RuntimeError, match="the planned fault"):
            pipeline.train([*options, "hydra.run.dir=cut"])
        return reference(options).parent


@pytest.fixture
def whole(shared):
    return shared / "whole"


@pytest.fixture
def cut(shared, options):
    return shutil.copytree(shared / "cut", Path("cut"))


def reference(options):
    return pipeline.train([*options, "hydra.run.dir=whole"]).path


def assert_mirrored(path, status="FINISHED"):
    run = pipeline.load(path)
    client = MlflowClient()
    assert client.get_run(run.run_id).info.status == status
    for key, points in run.history.items():
        logged = client.get_metric_history(run.run_id, key)
        assert sorted((metric.step, metric.value) for metric in logged) == points


@pytest.mark.parametrize(
    ("step", "more"),
    [
        (2, []),
        (7, ["scheduler=cosine", "scheduler.warmup_steps=6"]),
        (12, ["checkpoint.every_n_steps=4", "scheduler=plateau", "scheduler.patience=0"]),
        (17, ["eval.validation.every_n_steps=3", "trainer.precision=16-mixed"]),
        (11, ["data.validation=0", "scheduler=one_cycle"]),
    ],
)
def test_a_failed_run_resumes_exactly(cli, options, whole, step, more):
    whole = reference([*options, *more]) if more else whole
    plan_fault(step, "raise")
    assert cli("train", *options, *more, "hydra.run.dir=cut").code == 1
    assert cli("resume", "cut").code == 0
    assert_same_run("cut", whole)
    assert not Path("cut/traceback.txt").exists()
    assert len(list(Path("cut/checkpoints").iterdir())) == 2


@pytest.mark.tracked
@pytest.mark.parametrize("point", [3, 14, "export"])
def test_a_killed_run_resumes_exactly_in_the_same_mlflow_run(cli, spawn, options, whole, point):
    options = [*options[:2], *options[3:], "exporter=[faulty]"]
    plan_fault(point, "SIGKILL")
    assert spawn("train", *options, "hydra.run.dir=cut").wait() == -signal.SIGKILL
    assert cli("resume", "cut").code == 0
    assert_same_run("cut", whole)
    assert_mirrored("cut")
    assert [file.read_text() for file in Path("cut/export").rglob("*.txt")] == ["whole"]


@pytest.mark.tracked
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_says_how_to_go_on(cli, spawn, options, whole, number):
    plan_fault(7, "wait")
    command = spawn("train", *options, "hydra.run.dir=cut")
    command.wait_until(Path("waiting").exists)
    for second in (["resume", "cut"], ["train", "hydra.run.dir=cut"]):
        assert cli(*second).code == 2
    children = psutil.Process(command.pid).children(recursive=True)
    os.killpg(command.pid, number)
    Path("waiting").unlink()
    assert command.wait() == 128 + number
    assert "saved at step 7. To go on: pipeline resume cut" in command.output
    assert "Traceback" not in command.output
    assert not [c for c in children if c.is_running() and c.status() != psutil.STATUS_ZOMBIE]
    stopped = pipeline.load("cut").result
    assert stopped.status == "interrupted"
    assert_mirrored("cut", "KILLED")

    assert cli("resume", "cut").code == 0
    assert pipeline.load("cut").run_id == stopped.run_id
    assert_same_run("cut", whole)
    assert_mirrored("cut")


@pytest.mark.tracked
def test_a_raised_limit_goes_on_as_if_never_stopped_even_after_a_resume_has_failed(cli, options):
    whole = reference([*options, "trainer.max_steps=9"])
    short = pipeline.train([*options, "trainer.max_steps=6", "hydra.run.dir=short"])
    names = ["result.json", "config.yaml", "metrics.jsonl", "model.safetensors"]
    before = [(short.path / name).read_bytes() for name in names]
    assert "Nothing is left to do" in cli("resume", "short").out
    assert cli("resume", "short", "trainer.max_steps=5").code == 2
    plan_fault(8, "raise")
    outcome = cli("resume", "short", "trainer.max_steps=9")
    assert (outcome.code, "the planned fault" in outcome.err) == (1, True)
    assert "short stays finished" in outcome.out
    assert [(short.path / name).read_bytes() for name in names] == before
    assert MlflowClient().get_run(short.run_id).info.status == "FINISHED"

    shutil.move("short", "moved")
    assert cli("resume", "moved", "trainer.max_steps=9").code == 0
    assert_same_run("moved", whole)
    change = {"key": "trainer.max_steps", "old": 6, "new": 9, "step": 6}
    assert pipeline.load("moved").result.changes == [change]


@pytest.mark.tracked
def test_a_run_that_is_killed_as_it_ends_reaches_mlflow_on_a_resume(cli, spawn, options):
    Path("plugins/late.py").write_text(
        "import os, pipeline\n"
        "@pipeline.hookimpl\n"
        "def pipeline_run_finished():\n"
        "    os.kill(os.getpid(), 9)\n"
    )
    command = spawn("train", *options, "trainer.max_steps=3", "hydra.run.dir=cut")
    assert command.wait() == -signal.SIGKILL
    assert "Nothing is left to do" in cli("resume", "cut").out
    assert_mirrored("cut")


@pytest.mark.tracked
def test_an_export_that_a_resume_does_not_write_again_is_set_aside(cli, options):
    run = pipeline.train([*options, "trainer.max_steps=2", "exporter=[faulty,torch]"])
    final, aside = run.path / "export/final", run.path / "export/final.before-step-4"
    older = (final / "model.pt2").read_bytes()
    (final / "notes.txt").write_text("the user's")
    outcome = cli("resume", run.path, "trainer.max_steps=4", "exporter=[faulty]")
    assert (outcome.code, aside.name in outcome.out) == (0, True), outcome
    assert sorted(file.name for file in final.iterdir()) == ["half.txt", "notes.txt"]
    assert {file.name: file.read_bytes() for file in aside.iterdir()} == {"model.pt2": older}
    for place, name in (("final", "half.txt"), (aside.name, "model.pt2")):
        sent = MlflowClient().list_artifacts(run.run_id, f"export/{place}")
        assert [Path(file.path).name for file in sent] == [name]


def test_other_settings_are_applied_or_refused_by_name(cli, cut):
    for override in ["optimizer.lr=0.1", "seed=1", "data.batch_size=4", "optimizer=sgd"]:
        outcome = cli("resume", cut, override)
        assert outcome.code == 2
        assert f"cannot change {override.partition('=')[0]}" in outcome.err
    assert cli("resume", cut, "~monitor.early_stopping").code == 0
    assert pipeline.load(cut).steps == 20
    assert "early_stopping" not in (cut / "config.yaml").read_text()


def test_changed_data_is_refused_and_moved_data_is_not(cli, cut):
    shutil.move("rows.npz", "moved.npz")
    rows = dict(np.load("moved.npz"))
    rows["x"][50, 2] += 0.001
    np.savez("rows.npz", **rows)
    outcome = cli("resume", cut)
    assert outcome.code == 2
    assert "The data has changed" in outcome.err
    assert cli("resume", cut, "data.path=moved.npz").code == 0


def test_an_eval_file_may_move_but_not_change(cli, options):
    save_rows("extra.npz", seed=1)
    extra = [*options, "+eval.extra.path=extra.npz"]
    assert cli("train", *extra, "trainer.max_steps=2", "hydra.run.dir=whole").code == 0
    assert cli("train", *extra, "trainer.max_steps=1", "hydra.run.dir=run").code == 0
    Path("extra.npz").rename("moved.npz")
    for file, override in {"extra.npz": [], "other.npz": ["eval.extra.path=other.npz"]}.items():
        save_rows(file, seed=2)
        outcome = cli("resume", "run", "trainer.max_steps=2", *override)
        assert (outcome.code, f"has changed since run began ({file})" in outcome.err) == (2, True)
    assert "the data has changed" in cli("rerun", "run", "hydra.run.dir=again").err
    assert "eval.extra.fingerprint" in cli("diff", "run", "again").out
    assert cli("resume", "run", "trainer.max_steps=2", "eval.extra.path=moved.npz").code == 0
    assert pipeline.load("run").metrics["extra"] == pipeline.load("whole").metrics["extra"]


@pytest.mark.parametrize("damage", ["cut short", "one flipped bit"])
def test_a_damaged_checkpoint_falls_back(cli, cut, whole, damage):
    newest = max((cut / "checkpoints").iterdir())
    content = bytearray(newest.read_bytes())
    content[content.index(b"optimizer_states")] ^= 1
    newest.write_bytes(content[:1000] if damage == "cut short" else content)
    outcome = cli("resume", cut)
    assert f"{newest} is damaged" in outcome.err
    assert "from step 5" in outcome.out
    assert_same_run(cut, whole)


def test_a_newer_format_is_refused_by_name(cli, cut):
    result = json.loads((cut / "result.json").read_text())
    (cut / "result.json").write_text(json.dumps(result | {"format": 4}))
    for command in ("resume", "eval", "export", "report"):
        outcome = cli(command, cut)
        assert outcome.code == 2
        assert "format 4" in outcome.err


def test_a_full_disk_fails_visibly_and_harms_nothing(cli, spawn, cut, whole):
    saved = {file: file.read_bytes() for file in (cut / "checkpoints").iterdir()}
    plan_fault(13, "wait")
    command = spawn("resume", cut)
    command.wait_until(Path("waiting").exists)
    # Past this size a write fails, as it does on a full disk.
    limit = min(map(len, saved.values())) // 2
    resource.prlimit(command.pid, resource.RLIMIT_FSIZE, (limit, limit))
    Path("waiting").unlink()
    assert command.wait() == 1
    assert "Cannot write to cut" in command.output
    assert {file: file.read_bytes() for file in (cut / "checkpoints").iterdir()} == saved
    assert cli("resume", cut).code == 0
    assert_same_run(cut, whole)


@pytest.mark.parametrize("folder", ["rows.npz/run", "/proc/run"])
def test_a_folder_that_cannot_be_made_is_named(cli, options, folder):
    outcome = cli("train", *options, f"hydra.run.dir={folder}")
    assert outcome.code == 2
    assert folder in outcome.err
    assert "Traceback" not in outcome.err
