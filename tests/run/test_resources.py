import os
from pathlib import Path

import pytest
import torch
from faults import plan_fault
from plain_training import assert_same_run, save_rows

import pipeline
from pipeline.record.tensors import read_weights, write_weights


@pytest.mark.parametrize(
    ("hidden", "limit", "size"),
    [
        ("[1000000,1000000]", None, "4,000.0 GB"),  # One tensor that cannot be allocated.
        (str([2000] * 41).replace(" ", ""), 200e6, "640.4 MB"),  # Many that can.
        ("[4000,4000]", 150e6, "64.2 MB"),  # It fits, but not with its gradients.
    ],
    ids=["one layer", "many layers", "training"],
)
def test_a_model_too_large_for_memory_is_refused_with_its_size(
    cli, monkeypatch, hidden, limit, size
):
    if limit:
        monkeypatch.setattr("pipeline.run.memory.memory_limit", lambda: int(limit))
    outcome = cli("train", *save_rows(), f"model.hidden={hidden}", "hydra.run.dir=run")
    assert outcome.code == 2
    assert f"too large for memory. Its weights take {size}" in outcome.err
    assert not Path("run").exists()


def test_a_finished_run_stores_its_best_weights_once_and_still_goes_on(cli):
    plan_fault("never", "raise")
    options = [*save_rows(), "model.hidden=[300,300]", "optimizer.lr=0.03", "monitor=[fault]"]
    run = pipeline.train([*options, "trainer.max_epochs=6", "hydra.run.dir=short"])
    assert run.result.best_step < run.steps
    (checkpoint,) = Path("short/checkpoints").iterdir()
    # The last weights, and AdamW's two moments.
    assert checkpoint.stat().st_size < 3.2 * Path("short/model.safetensors").stat().st_size

    assert cli("resume", "short", "trainer.max_epochs=9").code == 0
    assert len(list(Path("short/checkpoints").iterdir())) == 1
    assert_same_run("short", pipeline.train([*options, "trainer.max_epochs=9"]).path)


def test_a_default_run_takes_at_most_seven_times_its_weights(project):
    run = pipeline.train(["model.hidden=[700,700]", "trainer.max_epochs=1"])
    sizes = {file.stat().st_ino: file.stat().st_size for file in run.path.rglob("*")}
    assert sum(sizes.values()) < 7 * (run.path / "model.safetensors").stat().st_size


def test_tied_weights_and_views_are_written_with_the_usual_mode(tmp_path):
    stack = torch.arange(6.0)
    weights = {"a": stack, "tied": stack, "view": stack[2:], "turned": stack.view(2, 3).T}
    write_weights(tmp_path / "weights", weights)
    torch.testing.assert_close(read_weights(tmp_path / "weights"), weights)
    (tmp_path / "usual").touch()
    assert len({entry.stat().st_mode for entry in os.scandir(tmp_path)}) == 1
