"""A released run forks to the end that its own release reached."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import pipeline

LONGER = ["trainer.max_steps=6"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "run", "step", "overrides", "expected"),
    [
        ("format-1", "image", 3, LONGER, "image"),
        ("format-1", "module", 16, [], "module"),
        ("format-2-loaders", "killed", 14, [], "killed"),
        ("format-2-loaders", "stacks/0", 4, [], "stacks-0"),
        ("format-2-loaders", "warm", 4, [], "warm"),
    ],
)
def test_a_fork_of_a_stored_run(project, stored, run, step, overrides, expected):
    shutil.copytree(Path(__file__).with_name(stored), project, dirs_exist_ok=True)
    fork = pipeline.fork(run, step, [*overrides, "exporter=[]"])
    # Not bit for bit, since another processor may have computed the expected weights.
    wanted = load_file(f"expected/{expected}.safetensors")
    found = load_file(fork.path / "model.safetensors")
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_a_new_rate_replaces_the_one_in_a_stored_checkpoint(project, stored):
    shutil.copytree(Path(__file__).with_name(stored), project, dirs_exist_ok=True)
    fork = pipeline.fork("sweep/0", 3, [*LONGER, "optimizer.lr=0.125", "exporter=[]"])
    on_the_cosine = 0.125 * (1 + math.cos(math.pi * 5 / 6)) / 2
    assert fork.history["train/lr"][-1] == (6, pytest.approx(on_the_cosine))
