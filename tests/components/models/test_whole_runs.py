"""Models, losses, images and text as a user meets them: through the commands."""

import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from repository import ROOT

import pipeline
from pipeline.core.config.compose import Composer

NETWORK = """
from torch import nn

class Net(nn.Linear):
    def __init__(self, in_features):
        super().__init__(in_features, 1)

def pinball(outputs, targets, quantile):
    gap = targets - outputs
    return (quantile * gap).maximum((quantile - 1) * gap)
"""


@pytest.fixture
def recipes(project):
    for folder in ("conf", "experiments"):
        shutil.copytree(ROOT / folder, project / folder)
    (project / "plugins").mkdir()
    for name in ("fashion_mnist.py", "mnist1d_signals.py"):
        shutil.copy(ROOT / "plugins" / name, project / "plugins")


def test_an_own_module_with_an_own_loss_learns_a_quantile(cli, project):
    (project / "mine.py").write_text(NETWORK)
    y = np.random.default_rng(0).uniform(0, 100, 1000)
    np.savez("data.npz", x=np.ones(1000), y=y)
    command = (
        "train data=arrays data.path=data.npz model=custom model._target_=mine.Net "
        "+model.loss._target_=mine.pinball +model.loss.quantile=0.9 data.validation=0 data.test=0 "
        "data.batch_size=1000 optimizer=sgd optimizer.lr=0.5 trainer.max_steps=100 exporter=[]"
    )
    outcome = cli(*command.split())
    assert (outcome.code, outcome.err) == (0, "")
    answer = pipeline.load("latest").predict(np.ones((1, 1)))["prediction"][0]
    assert answer == pytest.approx(np.quantile(y, 0.9), abs=1)


def test_a_cnn_learns_a_folder_of_mixed_images_and_predicts_files(cli, project):
    random = np.random.default_rng(0)
    for number in range(40):
        label, level = [("dark", 0), ("light", 150)][number % 2]
        pixels = random.integers(level, level + 100, (*random.integers(8, 20, 2), 3), np.uint8)
        mode, suffix = [("RGB", "jpg"), ("L", "png"), ("RGBA", "webp")][number % 3]
        (project / "photos" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).convert(mode).save(f"photos/{label}/{number}.{suffix}")
    command = (
        "train data=images data.path=photos data.size=8 data.crop=1 data.flip=true model=cnn "
        "data.class_weights=balanced model.channels=[4] trainer.max_steps=25 exporter=[torch]"
    )
    outcome = cli(*command.split())
    assert (outcome.code, outcome.err) == (0, "")
    assert cli("predict", "latest", "photos", "-o", "out.csv").code == 0
    answers = pd.read_csv("out.csv")
    assert len(answers) == 40
    assert answers["prediction"].tolist() == [Path(file).parent.name for file in answers["file"]]


@pytest.mark.usefixtures("recipes")
def test_the_text_recipe_runs_with_no_file_and_reports_bits_per_byte(cli):
    recipe = ["experiment=text", "data.validation=0.002", "data.test=0.002"]
    outcome = cli("train", *recipe, "trainer.max_steps=20", "exporter=[]")
    assert (outcome.code, outcome.err) == (0, "")
    run = pipeline.load("latest")
    spec = Composer().config(recipe).data
    text = torch.tensor(spec.load(pipeline.DataContext()).splits["test"].text).long()
    inputs, targets = (part.unfold(0, 64, 64) for part in (text[:-1], text[1:]))
    chances = run.model(inputs).log_softmax(2).gather(2, targets[..., None])
    bits = run.metrics["test"]["bits_per_byte"]
    assert bits == pytest.approx(-chances.mean().item() / math.log(2), rel=1e-4)
    assert bits < 7


@pytest.mark.usefixtures("recipes")
def test_a_recipes_optimizer_settings_do_not_reach_another_optimizer():
    composer = Composer()
    plain_sgd = composer.config(["optimizer=sgd"]).optimizer
    for recipe in ("fashion_mnist", "mnist1d", "text"):
        tuned = composer.config([f"experiment={recipe}"])
        other = composer.config([f"experiment={recipe}", "optimizer=sgd"])
        assert (tuned.data.name, tuned.optimizer.name) == (recipe, "adamw")
        assert (other.optimizer, other.model) == (plain_sgd, tuned.model)
