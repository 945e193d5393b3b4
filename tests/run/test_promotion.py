"""`pipeline promote` moves an alias only on evidence from rows that neither run has seen."""

import json
import shutil
import sys
import uuid
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from PIL import Image
from sklearn import metrics

import pipeline
from pipeline.components.models.seen_rows import read_row_splits
from pipeline.run.saved.contest import NotComparable, compare_runs
from pipeline.run.saved.evaluate import training_data
from pipeline.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("project")
QUICK = ["trainer=stacked", "exporter=[]", "model.hidden=[8]", "baseline=none"]
TABLE = ["data=table", "data.path=t.csv", "data.target=y", "data.test=0.4"]
GOOD, POOR = ["trainer.max_steps=40", "optimizer.lr=0.05"], ["trainer.max_steps=1"]


@pytest.fixture(autouse=True)
def _few_resamples(monkeypatch):
    monkeypatch.setattr("pipeline.components.evaluation.interval.RESAMPLES", 100)


@pytest.fixture
def name():
    return f"model {uuid.uuid4().hex[:8]}"


@pytest.fixture
def client(shared_store):
    return MlflowClient(shared_store)


def table(rows=400, seed=0):
    values = np.random.default_rng(seed).normal(size=(rows, 3)).round(5)
    frame = pd.DataFrame(values, columns=list("abc"))
    return frame.assign(y=np.where(frame.a + frame.b > 0, "yes", "no"))


def trained(name, *overrides):
    run = pipeline.train([*QUICK, *overrides, f"hydra.run.dir=runs/{name}"])
    return RunFolder(run.path)


def held_out(run, frame):
    return frame[read_row_splits(run).splits == 2]


def loss(run, rows):
    answers = pipeline.load(run.path).predict(rows)
    return -np.log([answers[f"probability_{y}"].iloc[n] for n, y in enumerate(rows.y)]).mean()


@pytest.mark.tracked
def test_the_life_of_an_alias(cli, name, client, project, monkeypatch, tmp_path_factory):
    frame, target = table(), f"{name}@champion"
    frame.to_csv("t.csv", index=False)
    poor, good = trained("poor", *TABLE, *POOR), trained("good", *TABLE, *GOOD)

    def holder():
        return client.get_model_version_by_alias(name, "champion")

    assert "is now version 1. Nobody held" in cli("promote", "poor", target).out
    won = pipeline.promote("good", target)
    rows = held_out(good, frame)
    assert (won.version, won.changed, won.comparison.rows) == (2, True, 160)
    assert won.comparison.candidate == pytest.approx(loss(good, rows), rel=1e-4)
    assert won.comparison.holder == pytest.approx(loss(poor, rows), rel=1e-4)
    tags = holder().tags
    assert tags["promotion.champion.outcome"] == "promoted"
    assert float(tags["promotion.champion.high"]) == won.comparison.high < 0
    served = mlflow.pyfunc.load_model(f"models:/{target}").predict(rows[list("abc")])
    expected = pipeline.load("good").predict(rows)
    assert np.allclose(served.probability_yes, expected.probability_yes, atol=1e-5)

    again = cli("promote", "good", target)
    assert (again.code, holder().tags) == (0, tags)
    assert "is still version 2" in again.out
    refused = cli("promote", "poor", target, "--metric", "accuracy")
    assert refused.code == 1
    assert f"{good.read_result().metrics['test']['accuracy']:.4f}" in refused.err
    assert int(holder().version) == 2
    assert client.get_model_version(name, "1").tags["promotion.champion.outcome"] == "refused"
    assert cli("promote", "poor", target, "--metric", "acuracy").code == 2
    assert pipeline.load(f"models:/{target}").path == good.path
    assert cli("promote", f"models:/{name}/1", target, "--force").code == 0
    assert (int(holder().version), holder().tags["promotion.champion.outcome"]) == (1, "forced")
    assert pipeline.load(f"models:/{target}").path == poor.path
    assert len(client.search_model_versions(f"name='{name}'")) == 2

    # A version keeps its weights when its run trains on, and when that run is removed.
    assert cli("resume", "good", "trainer.max_steps=60").code == 0
    assert cli("remove", "good", "--yes").code == 0
    version = f"models:/{name}/2"
    for command in (["resume", version], ["remove", version, "--yes"]):
        assert "never changes" in cli(*command).err

    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    rows.to_csv("new.csv", index=False)
    assert cli("predict", version, "new.csv", "-o", "out.csv").code == 0
    assert np.allclose(pd.read_csv("out.csv").probability_yes, expected.probability_yes, atol=1e-6)
    assert "optimizer.lr" in cli("diff", version, f"models:/{target}").out
    assert cli("export", version, "exporter=[torch]").code == 0
    assert not list(Path("runs").rglob("sample.*"))
    assert "no run under" in cli("runs").out
    outcome = pipeline.promote(version, target, data="new.csv")
    assert outcome.comparison.candidate == pytest.approx(won.comparison.candidate)

    shutil.copy(project / "t.csv", "t.csv")
    child = trained("child", *TABLE, *POOR, f"model.init_from=models:/{target}".replace(" ", "\\ "))
    assert child.read_result().parent.path == child.read_settings()["model"]["init_from"] == version
    shutil.rmtree("runs/.models")
    assert cli("rerun", "child", "hydra.run.dir=runs/again").code == 0
    assert RunFolder("runs/again").read_result().metrics == child.read_result().metrics


def test_a_table_loads_without_the_module_of_its_model():
    table().to_csv("t.csv", index=False)
    Path("gone.py").write_text("from torch.nn import Linear")
    own = ["model=custom", "model._target_=gone.Linear", "exporter=[]", "baseline=none"]
    run = RunFolder(pipeline.train([*TABLE, *POOR, *own]).path)
    config = run.read_config()
    shutil.rmtree(run.path / "code")
    Path("gone.py").unlink()
    sys.modules.pop("gone", None)
    assert training_data(run, config, run.read_schema(), False).splits["test"].rows == 160


def test_runs_on_other_files_splits_and_columns_are_scored_on_rows_new_to_both():
    frame = table(900)
    frame.loc[frame.c > 1.5, "y"] = "maybe"
    old = frame[:500].query("y != 'maybe'").sample(frac=1, random_state=0)
    old[["y", "b", "a"]].to_parquet("old.parquet", index=False)
    frame.to_csv("t.csv", index=False)
    holder = trained("holder", *TABLE, *GOOD, "data.path=old.parquet", "data.split_seed=3")
    candidate = trained("candidate", *TABLE, *GOOD)

    seen = old.index[read_row_splits(holder).splits != 2]
    rows = held_out(candidate, frame).drop(seen, errors="ignore")
    found = compare_runs(candidate, holder, None, "f1")
    assert 30 < found.rows == len(rows) < 360
    for run, score in ((candidate, found.candidate), (holder, found.holder)):
        predicted = pipeline.load(run.path).predict(rows).prediction
        assert score == pytest.approx(metrics.f1_score(rows.y, predicted, average="macro"))

    # A given file is filtered too, and a warm start has seen the rows of its parent.
    assert compare_runs(candidate, holder, "t.csv", "accuracy").rows == len(rows)
    table(300, seed=1).to_csv("later.csv", index=False)
    child = trained("child", *TABLE, *POOR, "data.path=later.csv", "model.init_from=holder")
    assert compare_runs(candidate, child, None, "accuracy").rows == len(rows)


def test_amounts_are_compared_in_their_own_units_with_row_weights():
    frame = table().assign(y=lambda rows: 100 * rows.a + 7, w=lambda rows: 1 + rows.c.abs())
    frame.to_csv("t.csv", index=False)
    frame[frame.a < 0].to_csv("low.csv", index=False)
    holder = trained("holder", *TABLE, *POOR, "data.path=low.csv", "data.exclude=[w]")
    candidate = trained("candidate", *TABLE, *GOOD, "data.weight=w", "objective=validation/r2")
    seen = frame[frame.a < 0].index[read_row_splits(holder).splits != 2]
    rows = held_out(candidate, frame).drop(seen, errors="ignore")
    found = compare_runs(candidate, holder, None, None)
    assert (found.metric, found.direction, found.is_win) == ("r2", "max", True)
    for run, score in ((candidate, found.candidate), (holder, found.holder)):
        predicted = pipeline.load(run.path).predict(rows).prediction
        expected = metrics.r2_score(rows.y, predicted, sample_weight=rows.w)
        assert score == pytest.approx(expected, abs=1e-4)


def test_what_the_records_cannot_show_is_refused():
    table().to_csv("t.csv", index=False)
    table(50, seed=1).to_csv("new.csv", index=False)
    plain = trained("plain", *TABLE, *POOR)
    shutil.copy(plain.weights_file(), "found.safetensors")
    trained("found", *TABLE, *POOR, "model.init_from=found.safetensors")
    child = trained("child", *TABLE, *POOR, "model.init_from=found")
    shutil.rmtree("runs/found")
    with pytest.raises(NotComparable, match=r"no record of the rows that the holder.*--data"):
        compare_runs(plain, child, None, None)
    assert compare_runs(plain, child, "new.csv", None).rows == 50

    whole = trained("whole", *TABLE, *POOR, "data.test=0", "data.validation=new.csv")
    for runs, path, message in [
        ((plain, whole), None, "^0 rows"),
        ((plain, whole), "new.csv", "^0 rows"),
        ((whole, plain), None, "no test rows"),
    ]:
        with pytest.raises(NotComparable, match=message):
            compare_runs(*runs, path, None)


@pytest.mark.parametrize("kind", ["file", "eval set", "parent", "array", "earlier release"])
def test_validation_rows_count_as_seen_after_their_file_is_gone(kind):
    frame, other = table(), table(100, seed=1)
    chosen_on = frame[:200]
    if kind == "array":
        (x, y), (x_given, y_given), (x_all, y_all) = (
            (rows[list("abc")].to_numpy(), rows.y.to_numpy(str))
            for rows in (other, chosen_on, frame)
        )
        np.savez("old.npz", x=x, y=y, x_validation=x_given, y_validation=y_given)
        np.savez("t.npz", x=x_all, y=y_all)
        data, old = ["data=arrays", "data.path=t.npz", "data.test=0.4"], ["data.path=old.npz"]
    else:
        for file, rows in {"t.csv": frame, "old.csv": other, "old_v.csv": chosen_on}.items():
            rows.to_csv(file, index=False)
        data, old = TABLE, ["data.path=old.csv", "data.validation=old_v.csv"]
    if kind == "eval set":
        old[1:] = ["+eval.march.path=old_v.csv", "objective=march/loss"]
    holder, candidate = trained("holder", *data, *POOR, *old), trained("new", *data, *POOR)
    if kind == "parent":
        table(100, seed=2).to_csv("old.csv", index=False)
        holder = trained("child", *data, *POOR, old[0], "model.init_from=holder")
        shutil.rmtree("runs/holder")
    for file in Path().glob("old*"):
        file.unlink()
    if kind == "earlier release":
        np.savez(holder.path / "rows.npz", **read_row_splits(holder)._asdict())
        with pytest.raises(NotComparable, match=r"the holder validated on.*--data"):
            compare_runs(candidate, holder, None, None)
        return
    unseen = held_out(candidate, frame).drop(chosen_on.index, errors="ignore")
    assert compare_runs(candidate, holder, None, None).rows == len(unseen) < 160


@pytest.mark.parametrize("kind", ["fixed arrays", "groups", "images", "text"])
def test_each_kind_of_data_gives_the_runs_own_test_scores(kind):
    frame, metric = table(), "accuracy"
    x, y = frame[list("abc")].to_numpy(), frame.y.to_numpy(str)
    model, data = QUICK, [*TABLE, "data.group=shop"]
    if kind == "groups":
        frame.assign(shop=frame.index // 4).to_csv("t.csv", index=False)
    elif kind == "fixed arrays":
        np.savez("t.npz", x=x[:300], y=y[:300], x_test=x[300:], y_test=y[300:])
        data = ["data=arrays", "data.path=t.npz"]
    elif kind == "images":
        for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(80, 4, 4))):
            Path("photos", y[number]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{y[number]}/{number}.png")
        data = ["data=images", "data.path=photos", "data.test=0.4"]
    else:
        Path("t.txt").write_text(frame.to_csv()[:4000])
        model, metric = ["exporter=[]", "baseline=none"], "bits_per_byte"
        data = ["data=text", "data.path=t.txt", "data.context_length=8", "data.batch_size=8"]
        data += ["model.layers=1", "model.width=8", "trainer=stacked"]
    runs = [RunFolder(pipeline.train([*model, *data, *POOR, f"seed={n}"]).path) for n in (0, 1)]
    found = compare_runs(*runs, None, None if kind == "text" else metric)
    first, second = (run.read_result().metrics["test"] for run in runs)
    assert (found.metric, found.rows) == (metric, first["rows"])
    assert (found.candidate, found.holder) == pytest.approx((first[metric], second[metric]))


OWN_CODE = """
import torch
import pytorch_lightning as pl
from torch.utils.data import DataLoader, TensorDataset, random_split

def rows(path=None):
    x = torch.randn(200, 2, generator=torch.Generator().manual_seed(len(path or "")))
    return TensorDataset(x, (x[:, 0] > 0).long())

class Data(pl.LightningDataModule):
    def __init__(self, path=None):
        super().__init__()
        self.path = path
    def setup(self, stage):
        if not hasattr(self, "parts"):
            self.parts = random_split(rows(self.path), [100, 40, 60])
    def train_dataloader(self): return DataLoader(self.parts[0], 50)
    def val_dataloader(self): return DataLoader(self.parts[1], 50)
    def test_dataloader(self): return DataLoader(self.parts[2], 50)

class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)
    def forward(self, x): return self.layer(x)
    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
    def validation_step(self, batch): self.log("val_loss", self.training_step(batch))
    def test_step(self, batch): self.log("test_loss", self.training_step(batch))
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 1.0)
"""


def test_own_modules_are_compared_only_if_they_hold_out_the_same_rows():
    Path("own.py").write_text(OWN_CODE)
    own = ["model=custom", "model._target_=own.Net", "data=custom", "data._target_=own.Data"]
    first, second, reseeded = (
        RunFolder(pipeline.train([*own, "exporter=[]", *more, f"hydra.run.dir=runs/{n}"]).path)
        for n, more in enumerate([["trainer.max_epochs=3"], POOR, [*POOR, "seed=1"]])
    )
    found = compare_runs(first, second, None, None)
    assert found.rows == 60
    for run, score in ((first, found.candidate), (second, found.holder)):
        assert score == pytest.approx(run.read_result().metrics["test"]["loss"], rel=1e-5)
    with pytest.raises(NotComparable, match="different test rows"):
        compare_runs(first, reseeded, None, None)


@pytest.mark.tracked
def test_a_foreign_holder_another_store_and_bad_names(cli, name, client, monkeypatch, project):
    table().to_csv("t.csv", index=False)
    trained("ours", *TABLE, *POOR)
    for target in ("churn", "churn@latest", "churn@v2", "a/b@c", "churn@a b", "@a"):
        assert cli("promote", "ours", target).code == 2
    assert "no file" in cli("promote", "ours", "churn@a", "--data", "none.csv").err
    for reference in (f"models:/{name}@a", f"models:/{name}/1", "models:/churn", "models:/a/b"):
        assert cli("report", reference).code == 2

    client.create_registered_model(name)
    client.create_model_version(name, (project / "theirs").as_uri())
    client.set_registered_model_alias(name, "champion", "1")
    assert "Did you mean" in cli("report", f"models:/{name}@champoin").err
    assert "is not a run" in cli("report", f"models:/{name}@champion").err
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", "sqlite:///other.db")
        assert "--move --uri" in cli("promote", "ours", f"{name}@champion").err
    refused = cli("promote", "ours", f"{name}@champion")
    assert (refused.code, "cannot be compared" in refused.err) == (1, True)
    assert int(client.get_model_version_by_alias(name, "champion").version) == 1

    # A version that was registered in MLflow itself has the run's own artifacts.
    source = client.get_model_version(name, "2")
    client.create_model_version(name, source.source, source.run_id)
    shutil.move("runs/ours", "gone")
    copy = pipeline.load(f"models:/{name}/3")
    assert copy.metrics == pipeline.load("gone").metrics
    assert pipeline.promote(f"models:/{name}/2", f"{name} copy@a").version == 1
    assert pipeline.load(f"models:/{name} copy@a").metrics == copy.metrics


@pytest.mark.tracked
def test_eval_reaches_mlflow_with_its_model_and_data(cli, name, client, monkeypatch):
    table().to_csv("t.csv", index=False)
    table(50, seed=1).to_csv("march.csv", index=False)
    run = trained("one", *TABLE, *POOR)
    pipeline.promote("one", f"{name}@a")
    run_id = run.read_result().run_id

    def evaluations():
        experiment = client.get_run(run_id).info.experiment_id
        query = f"tags.`mlflow.parentRunId` = '{run_id}'"
        return client.search_runs([experiment], query, order_by=["start_time"])

    assert cli("eval", f"models:/{name}@a", "+eval.march.path=march.csv").code == 0
    (child,) = evaluations()
    kept = json.loads((run.path / "evaluations.jsonl").read_text())["metrics"]
    assert child.data.metrics["march/accuracy"] == kept["march"]["accuracy"]
    assert child.data.tags["pipeline.model_version"] == f"models:/{name}/1"
    digests = {each.dataset.name: each.dataset.digest for each in child.inputs.dataset_inputs}
    assert len(set(digests.values())) == 3
    model = client.get_logged_model(client.get_model_version(name, "1").source.partition("/")[2])
    (metric,) = (metric for metric in model.metrics if metric.key == "march/loss")
    assert (metric.value, metric.dataset_digest) == (kept["march"]["loss"], digests["march"])

    def fail(*_, **__):
        raise pipeline.core.errors.RunError("down")

    table(50, seed=2).to_csv("march.csv", index=False)
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.store.tracking.mirroring.ask_store", fail)
        assert "tracking is behind" in cli("eval", "one", "+eval.march.path=march.csv").err
    assert "1 sent" in cli("sync").out
    assert "1 up to date" in cli("sync").out
    later = {
        each.dataset.name: each.dataset.digest for each in evaluations()[1].inputs.dataset_inputs
    }
    assert (later["test"], later["march"] == digests["march"]) == (digests["test"], False)
    assert len(evaluations()) == 2
    assert cli("remove", "one", "--yes").code == 0
    assert not evaluations()
