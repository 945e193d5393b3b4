"""Small data, and a plain PyTorch loop to hold runs against."""

import numpy as np
import torch
from safetensors.torch import load_file

from pipeline.store.checkpoints import read_checkpoint
from pipeline.store.folder import RunFolder
from pipeline.store.journal import read_history


def save_rows(path="rows.npz", rows=101, seed=0, **more):
    """Three noisy classes. Returns the overrides that train on them without exports."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 6)).astype(np.float32)
    y = (x[:, :3] + random.normal(size=(rows, 3))).argmax(1)
    np.savez(path, x=x, y=y, **more)
    return ["data=arrays", f"data.path={path}", "exporter=[]"]


def last_weights(path):
    return read_checkpoint(RunFolder(path))["model"]


def assert_same_run(path, expected):
    """Bit for bit: the kept and the last weights, every metric, and how it ended."""
    folders = RunFolder(path), RunFolder(expected)
    for read in (lambda f: load_file(f.weights_file()), lambda f: last_weights(f.path)):
        torch.testing.assert_close(*map(read, folders), rtol=0, atol=0)
    assert read_history(folders[0].journal_file) == read_history(folders[1].journal_file)
    fields = {"status", "steps", "best_step", "objective", "metrics", "stopped", "monitors"}
    result, expected_result = (f.read_result().model_dump(include=fields) for f in folders)
    assert result == expected_result


def plain_loop(model, optimizer, x, y, *, batch_size, epochs, clip=None, autocast=None):
    for _ in range(epochs):
        for inputs, targets in zip(x.split(batch_size), y.split(batch_size), strict=True):
            optimizer.zero_grad()
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = torch.nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return model
