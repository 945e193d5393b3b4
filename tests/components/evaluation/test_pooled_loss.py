"""A loss over all rows is torch's on them at once, whatever the batches are."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from pipeline.components.evaluation.evaluator import Evaluator
from pipeline.components.models.build import load_data
from pipeline.components.models.loss import build_loss
from pipeline.core.config.compose import Composer
from pipeline.core.plugin.data import Plan


@pytest.mark.parametrize(
    "options",
    [{"weight": [1, 9, 0]}, {"ignore_index": 2}, {"weight": [2, 1, 3], "ignore_index": 0}],
)
def test_class_weights_and_ignored_targets(project, options):
    random = np.random.default_rng(0)
    np.savez("rows.npz", x=random.normal(size=(200, 3)), y=np.sort(random.integers(3, size=200)))
    typed = [f"+model.loss.{key}={value}".replace(" ", "") for key, value in options.items()]
    loss = "+model.loss._target_=torch.nn.CrossEntropyLoss"
    config = Composer().config(["data=arrays", "data.path=rows.npz", loss, *typed])
    data = load_data(config)
    split, criterion = data.splits["train"], build_loss(config.model, data.schema)
    x, y, *_ = next(split.batches(Plan(500)))
    weight = torch.tensor(options.get("weight", [1, 1, 1])).float()
    counted = y != (ignored := options.get("ignore_index", -100))
    wanted = {
        "rows": int(counted.sum()),
        "loss": cross_entropy(x, y, weight, ignore_index=ignored).item(),
        "accuracy": (x.argmax(1) == y)[counted].float().mean().item(),
    }
    for size in (1, 7, 500):
        evaluator = Evaluator("", config.eval["validation"], split, data.schema, criterion, size)
        assert evaluator.score(torch.nn.Identity()) == pytest.approx(wanted, rel=1e-5)
