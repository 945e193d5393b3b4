"""No GPU is needed: the meta device stands in for one, and a list for pinned memory."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from pipeline.components.data.custom.loaders import LoaderSplit
from pipeline.components.data.custom.splits import DatasetSplit
from pipeline.core.plugin.data import Plan


@pytest.fixture
def pinned_by(monkeypatch):
    """How many tensors a pass over a split pins."""
    pinned = []
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *_: pinned.append(self) or self)

    def count(split, device):
        pinned.clear()
        assert [rows for _, rows, _ in split.raw_batches(Plan(4, device=device))] == [4, 4]
        return len(pinned)

    return count


def rows_on(device):
    return TensorDataset(torch.ones(8, 2, device=device), torch.ones(8))


@pytest.mark.parametrize(("asks", "pins"), [(True, 4), (False, 0)])
def test_a_users_loader_says_whether_to_pin(pinned_by, asks, pins):
    assert pinned_by(LoaderSplit(DataLoader(rows_on("cpu"), 4, pin_memory=asks)), "cuda") == pins


@pytest.mark.parametrize(("home", "pins"), [("cpu", 4), ("meta", 0)])
def test_a_dataset_is_pinned_only_on_its_way_from_the_cpu_to_a_gpu(pinned_by, home, pins):
    split = DatasetSplit(rows_on(home), np.arange(8), workers=0)
    assert pinned_by(split, "cuda") == pins
    assert pinned_by(split, "cpu") == 0
