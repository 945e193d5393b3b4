"""What was scored is what is served: by `predict`, by each export, or by none of them."""

import importlib
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import pipeline
from pipeline.store.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")

PROJECT = """
import pytorch_lightning as L
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset


def rows(count, seed):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x * 40 + 120, (x[:, 0] > 0).long())


def scaled(x):
    return (x - 120) / 40


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(rows(64, 0), 16)

    def val_dataloader(self):
        return DataLoader(rows(40, 1), 16)

    def predict_dataloader(self):
        return DataLoader(rows(40, 1), batch_size=16)


class Hooked(Data):
    def setup(self, stage):
        if stage == "fit":
            self.mean = rows(64, 0).tensors[0].mean()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return (batch[0] - self.mean) / 40, batch[1]


class Drawn(Hooked):
    def setup(self, stage):
        if stage == "fit":
            self.mean = rows(64, 0).tensors[0][torch.randperm(64)[:4]].mean()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            torch.save(self.mean, "mean.pt")
        return super().on_after_batch_transfer(batch, dataloader_idx)


class Peeking(Data):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return scaled(batch[0]) + batch[1][:, None], batch[1]


class Squares(Data):
    def train_dataloader(self):
        x, y = rows(64, 0).tensors
        return DataLoader(TensorDataset(x.view(-1, 2, 2), y), 16)

    val_dataloader = train_dataloader

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return scaled(batch[0]).flatten(1), batch[1]


class Doubles(Data):
    def train_dataloader(self):
        x, y = rows(64, 0).tensors
        return DataLoader(TensorDataset(x.double(), y), 16)

    val_dataloader = train_dataloader


class Bare(Data):
    def predict_dataloader(self):
        return [DataLoader(rows(count, 1).tensors[0], batch_size=16) for count in (40, 3)]


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))

    def forward(self, x):
        return self.net(x)

    def logits(self, x):
        return self(x)

    def training_step(self, batch, batch_idx):
        return cross_entropy(self.logits(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        logits = self.logits(batch[0])
        self.log("val_loss", cross_entropy(logits, batch[1]))
        self.log("val_acc", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Timid(Net):
    def forward(self, x):
        return 0.5 + self.net(x) / 1e5


class Converting(Net):
    def logits(self, x):
        return self(x.float())


class Scaling(Net):
    def logits(self, x):
        return self.forward(scaled(x))


class ScalingForLayers(Net):
    def logits(self, x):
        return self.net(scaled(x))


class ScalingInTraining(Scaling):
    validation_step = L.LightningModule.validation_step


class Forgetting(Scaling):
    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class Logits(Scaling):
    def predict_step(self, batch, batch_idx):
        return self.logits(batch[0])


class Probabilities(Scaling):
    def predict_step(self, batch):
        return self.logits(batch[0]).softmax(1)


class TakingInputs(Scaling):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.logits(batch).argmax(1)


class Choosing(Net):
    def predict_step(self, batch, batch_idx):
        return self(batch[0]).argmax(1)


class Echoing(Scaling):
    def predict_step(self, batch, batch_idx):
        return {"guess": self.logits(batch[0]).argmax(1), "truth": batch[1]}


class Sharpening(Logits):
    def on_predict_batch_start(self, batch, batch_idx):
        self.factor = batch_idx + 1

    def predict_step(self, batch, batch_idx):
        return self.logits(batch[0]) * self.factor


class Rebuilding(Logits):
    def setup(self, stage):
        if stage == "predict":
            self.net = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 3), nn.Linear(3, 4)

    def training_step(self, batch, batch_idx):
        return (self.decoder(self.encoder(batch[0])) - batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Embedding(Autoencoder):
    def forward(self, x):
        return self.encoder(x)


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, noise):
        return self.generator(noise)

    def validation_step(self, batch, batch_idx):
        pass

    def training_step(self, batch, batch_idx):
        for sign, optimizer in zip((-1, 1), self.optimizers()):
            optimizer.zero_grad()
            self.manual_backward(sign * self.critic(self(torch.randn(8, 4))).mean())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.critic)]
"""


@pytest.fixture
def served(project, monkeypatch):
    Path("served.py").write_text(PROJECT)
    monkeypatch.syspath_prepend(project)
    return importlib.import_module("served")


def options(model, data="Data"):
    classes = [f"model._target_=served.{model}", f"data._target_=served.{data}"]
    return ["model=custom", "data=custom", *classes, "trainer.max_epochs=3"]


def train(model, data="Data", exporters="[]"):
    return pipeline.train([*options(model, data), f"exporter={exporters}"])


def onnx_answers(run, x):
    session = onnxruntime.InferenceSession(run.exports["final"]["onnx"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"input": x.numpy()}), strict=True))


def test_every_route_goes_through_a_datamodules_hook(served, cli, capsys):
    run = pipeline.train(options("Net", "Hooked"))
    x, y = served.rows(40, 1).tensors
    mean = served.rows(64, 0).tensors[0].mean()
    wanted = run.model((x - mean) / 40).softmax(1)[:, 1].detach()
    assert ((wanted > 0.5) == y).float().mean() > 0.85
    scores = run.metrics["validation"]
    assert scores["accuracy"] == pytest.approx(scores["acc"])
    assert cli("predict", run.path, "-o", "own.csv").code == 0
    assert cli("export", run.path, "exporter=[onnx]").code == 0
    exports = run.exports["final"]
    routes = [
        run.predict(x)["probability_1"],
        pd.read_csv("own.csv")["probability_1"],
        onnx_answers(run, x)["probabilities"][:, 1],
        torch.export.load(exports["torch"]).module()(x)["probabilities"][:, 1].detach(),
        mlflow.pyfunc.load_model(str(exports["mlflow"])).predict(x.numpy())["probability_1"],
    ]
    for answers in routes:
        np.testing.assert_allclose(answers, wanted, atol=1e-5)
    assert exports["lightning"].suffix == ".ckpt"

    # A run that has recorded no route finds it.
    RunFolder(run.path).update(serving=None)
    (run.path / "sample_outputs.safetensors").unlink()
    np.testing.assert_allclose(
        pipeline.load(run.path).predict(x)["probability_1"], wanted, atol=1e-5
    )
    assert "now predicts through its batch hooks" in capsys.readouterr().err


def test_rows_have_the_shape_that_the_loader_gives(served):
    run = train("Net", "Squares", "[torch]")
    x, _ = served.rows(5, 1).tensors
    wanted = run.model(served.scaled(x)).softmax(1)[:, 1].detach()
    np.testing.assert_allclose(run.predict(x.view(-1, 2, 2))["probability_1"], wanted, atol=1e-5)


@pytest.mark.parametrize("model", ["Probabilities", "Rebuilding"])
def test_predict_step_gives_the_answers(served, model):
    run = train(model, exporters="[torch]")
    x, _ = served.rows(40, 1).tensors
    wanted = run.model(served.scaled(x)).softmax(1)[:, 1].detach()
    exported = torch.export.load(run.exports["final"]["torch"]).module()(x)["probabilities"]
    for answers in (run.predict(x), run.predict()):
        np.testing.assert_allclose(answers["probability_1"], wanted, atol=1e-5)
    np.testing.assert_allclose(exported[:, 1].detach(), wanted, atol=1e-5)


def test_a_predict_step_may_take_the_inputs_alone_from_several_loaders(served):
    run = train("TakingInputs", "Bare")
    x, _ = served.rows(40, 1).tensors
    wanted = run.model(served.scaled(x)).argmax(1).tolist()
    assert run.predict(x)["prediction"].tolist() == wanted
    own = run.predict()
    assert own["dataloader_idx"].tolist() == [0] * 40 + [1] * 3
    assert own["prediction"].tolist()[:40] == wanted


def test_made_up_targets_never_reach_the_answers(served):
    run = train("Echoing", exporters="[onnx]")
    x, y = served.rows(40, 1).tensors
    wanted = run.model(served.scaled(x)).argmax(1).tolist()
    assert run.predict(x).to_dict("list") == {"guess": wanted}
    assert {name: v.tolist() for name, v in onnx_answers(run, x).items()} == {"guess": wanted}
    assert run.predict().to_dict("list") == {"guess": wanted, "truth": y.tolist()}


@pytest.mark.parametrize(
    "model", ["Scaling", "ScalingForLayers", "ScalingInTraining", "Forgetting"]
)
def test_inputs_that_only_the_steps_scale_are_scored_but_never_served(served, cli, capsys, model):
    run = pipeline.train(options(model))
    assert "skipped the default exports torch, onnx, mlflow" in capsys.readouterr().err
    assert list(run.exports["final"]) == ["lightning"]
    if model == "ScalingInTraining":  # No step shows what validation would feed the network.
        assert run.metrics == {}
    else:  # The usual metrics are of what the step fed it.
        scores = run.metrics["validation"]
        assert 0.85 < scores["accuracy"] == pytest.approx(scores["acc"])
    for rows in (served.rows(3, 1).tensors[0], None):
        with pytest.raises(pipeline.UserError, match="predict_step"):
            run.predict(rows)
    refused = cli("train", *options(model), "exporter=[onnx]", "hydra.run.dir=asked")
    assert (refused.code, "predict_step" in refused.err, Path("asked").exists()) == (2, True, False)


def test_a_predict_step_that_is_written_later_serves_the_stored_run(served, monkeypatch):
    run = train("Scaling")
    monkeypatch.setattr(served.Scaling, "predict_step", served.Logits.predict_step)
    x, _ = served.rows(40, 1).tensors
    wanted = run.model(served.scaled(x)).argmax(1).tolist()
    assert run.predict(x)["prediction"].tolist() == wanted


def test_an_export_is_checked_against_lightnings_loop(served, cli):
    refused = cli("train", *options("Sharpening"), "exporter=[torch]")
    assert (refused.code, "hooks of the predict loop" in refused.err) == (2, True)


@pytest.mark.parametrize("model", ["Autoencoder", "Gan"])
def test_default_exporters_never_stop_training(served, capsys, model):
    run = pipeline.train(options(model))
    assert capsys.readouterr().err.count("skipped the default exports") == 1
    opened = getattr(served, model).load_from_checkpoint(run.exports["final"]["lightning"])
    torch.testing.assert_close(opened.state_dict(), run.model.state_dict(), rtol=0, atol=0)


def test_a_forward_that_runs_part_of_the_network_is_served(served):
    run = train("Embedding")
    assert run.metrics == {}
    x, _ = served.rows(5, 1).tensors
    np.testing.assert_allclose(run.predict(x), run.model.encoder(x).detach(), rtol=1e-5)


def test_a_step_may_convert_the_type_of_its_inputs(served):
    run = train("Converting", "Doubles")
    x, _ = served.rows(5, 1).tensors
    assert run.predict(x)["prediction"].tolist() == run.model(x).argmax(1).tolist()


def test_built_in_data_is_scaled_before_predict_step_and_its_labels_come_back(served):
    x, y = served.rows(200, 0).tensors
    table = pd.DataFrame(x.numpy(), columns=list("abcd")).assign(target=y.numpy() * 2 + 1)
    table.to_csv("rows.csv", index=False)
    data = ["data=table", "data.path=rows.csv", "data.target=target", "data.batch_size=16"]
    model = ["model=custom", "model._target_=served.Choosing", "trainer.max_epochs=3"]
    run = pipeline.train([*data, *model, "exporter=[]"])
    assert (run.predict(table)["prediction"] == table["target"]).mean() > 0.9


def test_a_built_in_model_needs_rows(cli):
    run = pipeline.train(["trainer=stacked", "trainer.max_steps=1", "exporter=[]"])
    outcome = cli("predict", run.path, "-o", "out.csv")
    assert (outcome.code, "Give the rows" in outcome.err) == (2, True)


def test_logits_that_happen_to_lie_between_0_and_1_get_no_warning(served):
    run = train("Timid")
    logits = run.model(served.rows(64, 0).tensors[0])
    assert 0 < logits.min() < logits.max() < 1
    assert not any("between 0 and 1" in line for line in RunFolder(run.path).read_result().warnings)


def built_in(data):
    return ["model=linear", "data=custom", f"data._target_=served.{data}", "trainer.max_epochs=2"]


def test_a_built_in_model_is_served_through_a_datamodules_hook(served, cli):
    run = pipeline.train([*built_in("Hooked"), "exporter=[torch]"])
    x, _ = served.rows(40, 1).tensors
    wanted = run.model((x - served.rows(64, 0).tensors[0].mean()) / 40).softmax(1)[:, 1].detach()
    assert cli("export", run.path, "exporter=[torch]").code == 0
    exported = torch.export.load(run.exports["final"]["torch"]).module()(x)["probabilities"]
    for answers in (run.predict(x)["probability_1"], exported[:, 1].detach()):
        np.testing.assert_allclose(answers, wanted, atol=1e-5)


@pytest.mark.parametrize("data", ["Squares", "Peeking"])
def test_a_built_in_model_is_not_served_without_hooks_that_it_needs(served, capsys, data):
    run = pipeline.train(built_in(data))
    assert "skipped the default exports torch, onnx, mlflow" in capsys.readouterr().err
    with pytest.raises(pipeline.UserError, match="batch hooks cannot be served"):
        run.predict(served.rows(3, 1).tensors[0])


@pytest.mark.parametrize(
    "chosen",
    [
        options("Net", "Drawn"),
        [*options("Net", "Drawn"), "eval.validation.sample_1_of_n=2"],
        built_in("Drawn"),
    ],
)
def test_a_hook_that_depends_on_a_random_split_sees_the_one_of_training(served, chosen):
    run = pipeline.train([*chosen, "seed=3", "exporter=[]"])
    x, _ = served.rows(40, 1).tensors
    wanted = run.model((x - torch.load("mean.pt")) / 40).softmax(1)[:, 1].detach()
    np.testing.assert_allclose(run.predict(x)["probability_1"], wanted, atol=1e-5)
