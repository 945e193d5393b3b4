"""Every plugin of this project keeps its contract."""

import contextlib
import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import tables
from PIL import Image
from plain_training import save_rows
from repository import ROOT

from pipeline.core.plugin.registry import KINDS, discover
from pipeline.testing import check

with contextlib.chdir(ROOT):
    PLUGINS = [f"{kind}={name}" for kind in KINDS for name in discover().components[kind]]
PLUGINS.remove("optimizer=from_model")  # It builds nothing, and `check` says so.
PLUGINS.remove("optimizer=lightning_cli")


def table():
    tables.write(Path("people.csv"), tables.people())
    return ["data.path=people.csv", "data.target=label"]


def pictures(count, side):
    return np.random.default_rng(count).integers(256, size=(count, side, side), dtype=np.uint8)


def images():
    for index, picture in enumerate(pictures(40, 12)):
        (folder := Path("images", "ab"[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{index}.png")
    return ["data.path=images", "data.size=12", "data.flip=true"]


def fashion_mnist():
    for name, count in (("train", 50), ("t10k", 20)):
        files = {"images-idx3": pictures(count, 28), "labels-idx1": np.uint8(np.arange(count) % 10)}
        for kind, values in files.items():
            header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
            Path(f"{name}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + values.tobytes()))
    return ["data.path=."]


def own_code():
    Path("mine.py").symlink_to(ROOT / "tests/run/users_project.py")
    return ["data._target_=mine.Noisy"]


def pretrained():
    from tiny_models import save_models, write_reviews

    save_models(Path.cwd())
    write_reviews()
    data = ["data=table", "data.path=reviews.csv", "data.target=mood"]
    model = ["model=huggingface", "model.pretrained=bert", "optimizer.lr=0.01"]
    return [*data, "data.exclude=[reply,stars,score]", *model, "exporter=[huggingface]"]


OVERRIDES = {
    "model=huggingface": pretrained,
    "exporter=huggingface": pretrained,
    "data=arrays": lambda: save_rows()[1:],
    "data=table": table,
    "data=text": lambda: ["data.batch_size=16"],
    "model=transformer": lambda: ["model.width=16", "model.layers=1", "model.heads=2"],
    "data=images": images,
    "data=fashion_mnist": fashion_mnist,
    "data=custom": own_code,
    "model=custom": lambda: [
        "model._target_=torch.nn.Linear",
        *("+model.in_features=6", "+model.out_features=3", *save_rows(rows=500)[:2]),
    ],
    "exporter=lightning": lambda: [
        *own_code(),
        *("data=custom", "model=custom", "model._target_=mine.Classifier"),
    ],
    "optimizer=custom": lambda: ["optimizer._target_=torch.optim.RMSprop"],
    "scheduler=custom": lambda: ["scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingLR"],
}


@pytest.mark.parametrize("plugin", PLUGINS)
@pytest.mark.slow
def test_it_passes_its_checks(project, plugin):
    (project / "plugins").symlink_to(ROOT / "plugins")
    report = check(plugin, OVERRIDES.get(plugin, list)())
    assert not report.failures, report
