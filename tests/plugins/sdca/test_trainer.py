import ast
from pathlib import Path

import numpy as np
import pandas as pd
import pipeline_sdca
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge

import pipeline

SDCA = ["trainer=sdca", "exporter=[]"]


def weights_of(run):
    return (run.path / "model.safetensors").read_bytes()


def test_a_default_run_keeps_the_optimum_and_exports_it(project):
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 20)).astype(np.float32)
    y = (x[:, :3] + random.normal(size=(300, 3))).argmax(1)
    np.savez("data.npz", x=x, y=y, x_validation=x[:30], y_validation=y[30:60])
    data = ["data=arrays", "data.path=data.npz", "data.standardize=false", "data.test=0"]
    run = pipeline.train(["trainer=sdca", "trainer.tolerance=1e-10", "exporter=[torch]", *data])

    # The validation labels are wrong, so early stopping and selection would both miss the optimum.
    best_step, _ = min(run.history["validation/loss"], key=lambda point: point[1])
    assert best_step + 10 < run.steps == run.result.best_step
    assert run.result.stopped["by"] == "trainer"
    gaps = [gap for _, gap in run.history["sdca/gap"]]
    assert len(gaps) == run.steps
    assert gaps[-1] <= 1e-10 < min(gaps[:-1])
    with_bias = np.c_[x, np.ones(300)]
    expected = LogisticRegression(fit_intercept=False, tol=1e-10).fit(with_bias, y)
    chances = run.predict(x).iloc[:, 1:].to_numpy()
    assert chances == pytest.approx(expected.predict_proba(with_bias), abs=1e-4)
    exported = torch.export.load(run.exports["final"]["torch"]).module()(torch.from_numpy(x))
    assert chances == pytest.approx(exported["probabilities"].detach().numpy(), abs=1e-5)


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_a_table_with_weights_and_a_large_category_matches_scikit_learn(project, task):
    random = np.random.default_rng(0)
    x, shop = random.normal(size=2400), np.arange(2400) % 120
    y = 50 + 3 * x + random.normal(size=120)[shop] + random.normal(size=2400)
    y = y if task == "regression" else (y > 51).astype(int)
    weights = random.uniform(0.5, 3, 2400)
    table = pd.DataFrame({"x": x, "shop": [f"shop{s}" for s in shop], "y": y, "w": weights})
    table.to_parquet("data.parquet")
    data = ["data=table", "data.path=data.parquet", "data.target=y", "data.weight=w"]
    options = ["data.validation=0", "data.test=0", "trainer.l2=0.01", "trainer.tolerance=1e-10"]
    run = pipeline.train([*SDCA, *data, *options])

    assert len(run.model.tables) == 1
    encoded = np.c_[(x - x.mean()) / x.std(), np.eye(120)[shop], np.ones(2400)]
    strength, answers = 0.01 * weights.sum(), run.predict(table).iloc[:, -1].to_numpy()
    if task == "regression":
        ridge = Ridge(strength, fit_intercept=False).fit(encoded, y - y.mean(), weights)
        expected = ridge.predict(encoded) + y.mean()
    else:
        logistic = LogisticRegression(C=1 / strength, fit_intercept=False, tol=1e-10)
        expected = logistic.fit(encoded, y, weights).predict_proba(encoded)[:, 1]
    assert answers == pytest.approx(expected, abs=1e-3)


def test_a_resumed_run_is_identical_and_a_short_one_warns(cli):
    whole = pipeline.train([*SDCA, "+monitor=phase"])
    short = cli("train", *SDCA, "+monitor=phase", "trainer.max_epochs=4", "hydra.run.dir=short")
    assert "stopped short of the optimum" in short.err
    resumed = cli("resume", "short", "trainer.max_epochs=1000")
    assert (resumed.code, resumed.err) == (0, "")
    run = pipeline.load("short")
    assert weights_of(run) == weights_of(whole)
    assert run.history == whole.history
    assert run.result.monitors["phase"]["examples"] == 1437 * run.steps
    assert run.metrics["test"]["accuracy"] > 0.95


def test_early_stopping_acts_when_it_is_configured(project):
    run = pipeline.train([*SDCA, "monitor.early_stopping.patience=1"])
    assert run.result.stopped["by"] == "early_stopping"
    assert run.result.best_step == run.steps - 1


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model=mlp", "model=mlp"),
        ("optimizer=sgd", "optimizer"),
        ("optimizer.lr=0.1", "optimizer"),
        ("scheduler=cosine", "scheduler"),
        ("model.loss=torch.nn.L1Loss", "model.loss"),
        ("+exporter=train_step", "train_step"),
        ("+trainer.devices=2", "trainer.devices"),
        ("trainer.l2=0", "trainer.l2"),
        ("trainer.loss=hinge data=arrays data.path=values.npz", "trainer.loss=hinge"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(cli, project, override, named):
    np.savez("values.npz", x=np.eye(40), y=np.linspace(0, 1, 40))
    outcome = cli("train", "trainer=sdca", *override.split())
    assert outcome.code == 2
    assert named in outcome.err
    assert not list(project.rglob("result.json"))


def test_augmented_or_oversized_data_is_refused(cli, project, monkeypatch):
    from PIL import Image

    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, 8, 8))):
        (folder := project / "images" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    outcome = cli("train", *SDCA, "data=images", "data.path=images", "data.flip=true")
    assert (outcome.code, "data.flip" in outcome.err) == (2, True)
    monkeypatch.setattr("pipeline_sdca.rows.MAX_VALUES", 10_000)
    outcome = cli("train", *SDCA)
    assert (outcome.code, "10,000 values" in outcome.err) == (2, True)
    assert not list(project.rglob("result.json"))


def test_it_imports_only_the_public_api():
    imported = set()
    for file in Path(pipeline_sdca.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    ours = {name for name in imported if name.startswith("pipeline.")}
    assert "pipeline.TrainerSpec" in ours
    assert ours <= {f"pipeline.{name}" for name in pipeline.__all__}
