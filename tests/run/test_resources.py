import errno
import os
from pathlib import Path

import pytest
import torch
from faults import plan_fault
from plain_training import assert_same_run, save_rows

import pipeline
from pipeline.core.machine import is_out_of_memory
from pipeline.store.tensors import read_weights, write_weights


@pytest.mark.parametrize(
    ("hidden", "limit", "size"),
    [
        ("[1000000,1000000]", None, "4.0 TB"),  # One tensor that cannot be allocated.
        (str([2000] * 41).replace(" ", ""), 200e6, "640.4 MB"),  # Many that can.
        ("[4000,4000]", 150e6, "64.2 MB"),  # It fits, but not with its gradients.
    ],
    ids=["one layer", "many layers", "training"],
)
def test_a_model_too_large_for_memory_is_refused_with_its_size(
    cli, monkeypatch, hidden, limit, size
):
    if limit:
        monkeypatch.setattr("pipeline.run.parts.memory_limit", lambda: int(limit))
    outcome = cli("train", *save_rows(), f"model.hidden={hidden}", "hydra.run.dir=run")
    assert outcome.code == 2
    assert f"too large for memory. Its weights take {size}" in outcome.err
    assert not Path("run").exists()


def ask_for_too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)  # Refused at once, by torch's own allocator.


@pytest.mark.parametrize(
    ("place", "code"),
    [
        ("pipeline.components.trainers.lightning.fit.fit", 2),
        ("pipeline.run.scoring.build_model", 2),
        ("pipeline.run.scoring._score", 2),
        ("pipeline.components.export.write._export", 1),
    ],
)
def test_refused_memory_is_explained_with_the_models_size(cli, monkeypatch, place, code):
    monkeypatch.setattr(place, ask_for_too_much)
    options = [*save_rows(), "model.hidden=[500,500]", "trainer.max_steps=1", "exporter=[torch]"]
    outcome = cli("train", *options)
    assert outcome.code == code
    assert "Out of memory, with a model whose weights take 1.0 MB" in outcome.err
    assert "Traceback" not in outcome.err


def test_a_lazy_layer_too_large_for_memory_is_not_taken_for_a_wrong_shape(cli):
    Path("lazy.py").write_text(
        "from torch import nn\ndef net(): return nn.Sequential(nn.LazyLinear(2**55))"
    )
    outcome = cli("train", *save_rows(), "model=custom", "model._target_=lazy.net")
    assert (outcome.code, "is too large for memory" in outcome.err) == (2, True)
    assert f"{6 * 4 * 2**55} bytes" in outcome.err


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), True),
        (torch.OutOfMemoryError(), True),
        (RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)"), True),
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate"), True),
        (OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_each_allocators_refusal_is_known(error, expected):
    assert is_out_of_memory(error) == expected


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


@pytest.mark.tracked
def test_a_default_run_shares_no_bytes_and_takes_at_most_eleven_times_its_weights(
    project, monkeypatch
):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    run = pipeline.train(["model.hidden=[700,700]", "trainer.max_epochs=1"])
    files = [file for file in Path("runs").rglob("*") if file.is_file()]
    assert len([file for file in files if file.name == "model.onnx"]) == 4
    assert [file for file in files if file.stat().st_nlink > 1] == []
    size = sum(file.stat().st_size for file in files if "mlflow.db" not in file.name)
    small_files = 500_000
    assert size < 11 * (run.path / "model.safetensors").stat().st_size + small_files


def test_tied_weights_and_views_are_written_with_the_usual_mode(tmp_path):
    stack = torch.arange(6.0)
    weights = {"a": stack, "tied": stack, "view": stack[2:], "turned": stack.view(2, 3).T}
    write_weights(tmp_path / "weights", weights)
    torch.testing.assert_close(read_weights(tmp_path / "weights"), weights)
    (tmp_path / "usual").touch()
    assert len({entry.stat().st_mode for entry in os.scandir(tmp_path)}) == 1
