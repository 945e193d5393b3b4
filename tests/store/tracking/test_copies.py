"""A copy of a run leaves the original's MLflow run alone, also when it cannot see the original."""

import json
import shutil
import socket

import pytest

from pipeline.core.plugin.config import TrackingOptions
from pipeline.store import tracking
from pipeline.store.folder import RunFolder

DEFAULTS = TrackingOptions()


@pytest.fixture
def original(store, new_run, log_steps):
    folder = new_run("a", status="finished")
    log_steps(folder, [1])
    tracking.update(folder, DEFAULTS)
    return folder


def copy_and_move_away(folder, name):
    copy = RunFolder(shutil.copytree(folder.path, folder.path.with_name("copy")))
    moved = RunFolder(folder.path.rename(folder.path.with_name("moved")))
    return RunFolder(copy.path.rename(copy.path.with_name(name))), moved


@pytest.mark.parametrize("is_older", [False, True])
def test_removing_a_copy_spares_the_run_of_an_original_that_has_moved(
    is_older, original, store, cli
):
    if is_older:
        notes = json.loads((original.path / "tracking.json").read_text())
        del notes["home"]
        (original.path / "tracking.json").write_text(json.dumps(notes))
    run_id = original.read_result().run_id
    copy, moved = copy_and_move_away(original, "b")
    assert cli("remove", copy.path, "--yes").code == 0
    assert store.get_run(run_id).info.lifecycle_stage == "active"
    tracking.update(moved, DEFAULTS)
    assert cli("remove", moved.path, "--yes").code == 0
    assert store.get_run(run_id).info.lifecycle_stage == "deleted"


def test_a_copy_on_another_machine_gets_a_run_of_its_own(
    original, store, log_steps, history, monkeypatch
):
    copy, moved = copy_and_move_away(original, "b")
    monkeypatch.setattr(socket, "gethostname", lambda: "laptop")
    log_steps(copy, [2])
    tracking.update(copy, DEFAULTS)
    assert history(store, moved) == [(1, 1)]
    assert history(store, copy) == [(1, 1), (2, 0.5)]
