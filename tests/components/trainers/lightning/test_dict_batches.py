"""Batches as Hugging Face's code makes them."""

from pathlib import Path

import pytest
import torch

import pipeline

CODE = """
from collections import UserDict
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader

NAMES = ["zebra", "ant", "mole"]


class Sentences(list):
    features = {"labels": SimpleNamespace(names=NAMES)}


def pad(rows):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row["ids"]) for row in rows], batch_first=True)
    labels = torch.tensor([row["label"] for row in rows])
    return UserDict(labels=labels, input_ids=ids, attention_mask=(ids > 0).long())


def sentences():
    rows = Sentences({"ids": [1 + n % 3] * (1 + n // 9), "label": n % 3} for n in range(45))
    return {name: DataLoader(rows, 9, collate_fn=pad) for name in ("train", "validation")}


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(4, 3)

    def forward(self, attention_mask, input_ids):
        return SimpleNamespace(logits=(self.words(input_ids) * attention_mask[..., None]).sum(1))


class Pictures(list):
    classes = NAMES


def pictures():
    return Pictures({"label": n, "name": str(n), "image": torch.eye(3)[n]} for n in [0, 1, 2] * 20)
"""
SHORT = ["data=custom", "optimizer.lr=0.3", "trainer.max_epochs=5", "exporter=[]"]


@pytest.fixture(autouse=True)
def code(project):
    Path("faces.py").write_text(CODE)


def test_named_inputs_of_varying_length_train_and_predict_label_names():
    classes = ["data._target_=faces.sentences", "model=custom", "model._target_=faces.Bag"]
    run = pipeline.train([*SHORT, *classes])
    ids = torch.tensor([[3, 3, 0], [1, 0, 0], [2, 2, 2]])
    answers = run.predict({"input_ids": ids.numpy(), "attention_mask": (ids > 0).long().numpy()})
    assert list(answers["prediction"]) == ["mole", "zebra", "ant"]
    assert run.metrics["validation"]["accuracy"] == 1


def test_the_target_is_found_by_its_key_wherever_it_stands():
    run = pipeline.train(
        [*SHORT, "data._target_=faces.pictures", "model=linear", "data.batch_size=8"]
    )
    assert list(run.predict(torch.eye(3).numpy())["prediction"]) == ["zebra", "ant", "mole"]
