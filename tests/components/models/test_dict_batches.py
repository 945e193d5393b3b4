"""A user's own Hugging Face code: dict batches of varying length, and outputs with `.logits`."""

import mlflow.pyfunc
import numpy as np
import pytest
import torch

import pipeline

OWN = """
import torch
import transformers


def model(outputs):
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    config = transformers.BertConfig(vocab_size=9, num_labels=outputs, **sizes)
    return transformers.BertForSequenceClassification(config)


class Rows(list):
    classes = ["low", "high"]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(r) for r, _ in rows], batch_first=True)
    labels = torch.tensor([label for _, label in rows])
    return transformers.BatchEncoding(
        {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
    )


def data():
    rows = Rows(([1, *[2 + 5 * (n % 2)] * (1 + n // 4)], n % 2) for n in range(32))
    loader = torch.utils.data.DataLoader(rows, 8, collate_fn=collate)
    return {"train": loader, "validation": loader}
"""


def test_it_trains_predicts_label_names_and_exports_for_any_length(project):
    pytest.importorskip("transformers")
    (project / "own.py").write_text(OWN)
    parts = ["model=custom", "model._target_=own.model", "data=custom", "data._target_=own.data"]
    fast = ["optimizer.lr=0.02", "trainer.max_epochs=15", "exporter=[mlflow]"]
    run = pipeline.train([*parts, *fast])
    ids = np.array([[1, *[2] * 5, *[0] * 14], [1, *[7] * 19]])
    rows = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}
    answers = run.predict(rows)
    assert answers["prediction"].tolist() == ["low", "high"]
    whole = run.model(**{name: torch.tensor(v) for name, v in rows.items()}, return_dict=True)
    wanted = whole.logits.detach().softmax(1)
    served = mlflow.pyfunc.load_model(str(run.exports["final"]["mlflow"])).predict(rows)
    for frame in (answers, served):
        np.testing.assert_allclose(
            frame[["probability_low", "probability_high"]], wanted, atol=1e-5
        )


INDEXED = """
import pytorch_lightning as pl
import torch


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(3, 2)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self(batch["image"]), batch["label"])


def data():
    return [{"image": torch.randn(3), "label": n % 2, "index": n} for n in range(40)]
"""


def test_a_module_that_reads_one_tensor_of_a_dict_predicts_on_that_alone(cli, project):
    (project / "own.py").write_text(INDEXED)
    parts = ["model=custom", "model._target_=own.Module", "data=custom", "data._target_=own.data"]
    run = pipeline.train([*parts, "trainer.max_steps=2", "exporter=[torch]"])
    assert cli("resume", run.path, "trainer.max_steps=3").code == 0
    x = torch.randn(4, 3)
    wanted = run.model(x).detach().softmax(1)[:, 1]
    np.testing.assert_allclose(run.predict(x)["probability_1"], wanted, atol=1e-6)
