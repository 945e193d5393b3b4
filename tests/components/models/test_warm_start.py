import functools
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from pytorch_lightning.utilities.parsing import AttributeDict
from safetensors.torch import load_file, save_model
from stored_runs import array_run, table_run

import pipeline
from pipeline.components.models.build import load_data
from pipeline.core.config.compose import Composer
from pipeline.core.errors import UserError
from pipeline.run.parts import build
from pipeline.store.checkpoints import read_checkpoint_at
from pipeline.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("project")
ARRAYS = ["data=arrays", "data.path=data.npz"]
FROM_RUN = ["model.init_from=runs/one", "seed=1"]
TIED = """
from torch import nn

class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 3))
        self[1].weight = self[0].weight
"""


def start(*overrides):
    config = Composer().config(overrides)
    return build(config, load_data(config))


def changed(model, source):
    before = source.state_dict()
    return [name for name, now in model.state_dict().items() if not torch.equal(now, before[name])]


def test_a_run_brings_its_weights_preprocessing_and_labels():
    source, rows = table_run()
    table = pd.read_csv("data.csv").query("label != 'maybe' and colour != 'red'")
    table.assign(age=table.age + 100).to_csv("later.csv", index=False)
    overrides = ["data=table", "data.path=later.csv", "data.target=label", "optimizer.lr=0"]
    run = pipeline.train([*overrides, *FROM_RUN, "trainer.max_steps=1", "exporter=[]"])
    pd.testing.assert_frame_equal(run.predict(rows), pipeline.load(source.path).predict(rows))


def test_other_labels_need_a_new_head_and_keep_the_rest():
    source, x = array_run(np.arange(60) % 3)
    np.savez("data.npz", x=x + 7, y=np.resize(["a", "b"], 60))
    with pytest.raises(UserError, match=r"model\.new_head=true"):
        start(*ARRAYS, *FROM_RUN)
    parts = start(*ARRAYS, *FROM_RUN, "model.new_head=true")
    assert changed(parts.model, source.model) == ["head.weight", "head.bias"]
    assert parts.data.schema == source.schema.model_copy(
        update={"labels": ("a", "b"), "outputs": 2}
    )


def test_a_file_brings_only_weights():
    source, x = array_run(np.arange(60) % 3)
    np.savez("data.npz", x=x + 7, y=np.arange(60) % 3)
    from_file = [*ARRAYS, "seed=1", "model.init_from=runs/one/model.safetensors"]
    parts = start(*from_file)
    assert changed(parts.model, source.model) == []
    np.testing.assert_allclose(parts.data.schema.input_mean, np.add(source.schema.input_mean, 7))
    np.savez("data.npz", x=x, y=np.arange(60) % 2)
    with pytest.raises(UserError, match=r"head.bias: \[3\] there, \[2\] here\nAdd model.new_head"):
        start(*from_file)


def test_tied_weights_load_from_a_file_that_holds_them_once(project):
    (project / "tied.py").write_text(TIED)
    model = ["model=custom", "model._target_=tied.Tied"]
    source, _ = array_run(np.arange(60) % 3, *model)
    save_model(source.model, "tied.safetensors")
    assert len(load_file("tied.safetensors")) == len(source.model.state_dict()) - 1
    parts = start(*ARRAYS, *model, "seed=1", "model.init_from=tied.safetensors")
    assert changed(parts.model, source.model) == []


def test_what_does_not_fit_is_refused_with_names_shapes_and_the_fix(project):
    array_run(np.arange(60) % 3, "model.hidden=[8]")
    (project / "weights.pt").touch()
    (project / "empty.safetensors").touch()
    for overrides, message in [
        (FROM_RUN, r"(?s)hidden0.weight: \[8, 5\] there, \[128, 5\] here.*had model.hidden=\[8\]"),
        ([*FROM_RUN, "model=linear"], "That run trained model=mlp"),
        ([*FROM_RUN, "model=linear", "model.new_head=true"], "That run trained model=mlp"),
        (["model.init_from=weights.pt"], "not a .safetensors file"),
        (["model.init_from=empty.safetensors"], "Cannot read the weights"),
        (["model.init_from=runs/two"], "model.init_from: 'runs/two' is not a run"),
        (["model.new_head=true"], "Add model.init_from"),
    ]:
        with pytest.raises(UserError, match=message):
            start(*ARRAYS, *overrides)


def test_linear_starts_where_sdca_ended():
    table_run()
    data = ["data=table", "data.path=data.csv", "data.target=label", "+data.columns.shop=category"]
    shared = [*data, "model=linear", "exporter=[]"]
    solved = pipeline.train([*shared, "trainer=sdca", "trainer.max_epochs=5"])
    run = pipeline.train(
        [*shared, "model.init_from=latest", "optimizer.lr=0", "trainer.max_steps=1"]
    )
    assert run.metrics["test"] == pytest.approx(solved.metrics["test"])


class Announces:
    """Unpickling one makes a file, as any code in a checkpoint could."""

    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_a_lightning_checkpoint_brings_its_weights_and_runs_no_code():
    source, _ = array_run(np.arange(60) % 3)
    settings = AttributeDict(
        config=OmegaConf.create({"sizes": [1, 2]}),
        optimizer=functools.partial(torch.optim.Adam, lr=np.float64(0.1)),
        net=source.model,
        tags={"a"},
        other=Announces(),
    )
    config = Composer().config([*ARRAYS, "seed=1", "model.init_from=last.ckpt"])
    for prefix in ("", "net.", "net._orig_mod."):
        state = source.model.state_dict(prefix=prefix)
        torch.save({"state_dict": state, "hyper_parameters": settings}, "last.ckpt")
        assert changed(build(config, load_data(config)).model, source.model) == []
    assert not Path("ran").exists()


def test_a_checkpoint_without_weights_is_refused():
    array_run(np.arange(60) % 3)
    torch.save({"epoch": 1}, "other.ckpt")
    Path("plain.ckpt").write_bytes(pickle.dumps(Announces()))
    for name, message in [
        ("other", "no state_dict"),
        ("plain", "cannot be read"),
        ("x", "no file"),
    ]:
        with pytest.raises(UserError, match=message):
            start(*ARRAYS, f"model.init_from={name}.ckpt")
    assert not Path("ran").exists()


TRANSFER = """
import lightning.pytorch as pl, torch
from torch import nn

def backbone():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4))

class Autoencoder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone, self.decoder = backbone(), nn.Linear(4, 5)
    def forward(self, x):
        return self.decoder(self.backbone(x))
    def training_step(self, batch, _):
        return nn.functional.mse_loss(self(batch[0]), batch[0])
    def validation_step(self, batch, _):
        self.log("val_loss", nn.functional.mse_loss(self(batch[0]), batch[0]))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = backbone(), nn.Linear(4, 2)
    def forward(self, x):
        return self.head(self.backbone(x))

def unlabelled():
    return torch.utils.data.TensorDataset(torch.randn(40, 5))
"""


@pytest.mark.parametrize("is_labelled", [True, False])
def test_init_layers_takes_the_backbone_of_a_run_with_a_decoder(is_labelled, capsys):
    Path("transfer.py").write_text(TRANSFER)
    x = np.random.default_rng(0).normal(50, 20, (60, 5)).astype(np.float32)
    np.savez("data.npz", x=x, y=np.arange(60) % 3)
    data = ARRAYS if is_labelled else ["data=custom", "data._target_=transfer.unlabelled"]
    short = ["trainer.max_steps=2", "exporter=[]", "hydra.run.dir=runs/one"]
    source = pipeline.train([*data, "model=custom", "model._target_=transfer.Autoencoder", *short])
    np.savez("data.npz", x=x + 7, y=np.resize(["a", "b"], 60))
    tune = [*ARRAYS, "model=custom", "model._target_=transfer.Classifier", "seed=1"]

    parts = start(*tune, FROM_RUN[0], "model.init_layers=[backbone]")
    shown = capsys.readouterr().out
    assert "loads backbone from runs/one/model.safetensors. These start afresh: head." in shown
    trained = load_file(source.path / "model.safetensors")
    expected = start(*tune).model.state_dict()
    expected |= {name: value for name, value in trained.items() if name.startswith("backbone.")}
    torch.testing.assert_close(parts.model.state_dict(), expected, rtol=0, atol=0)
    assert parts.data.schema.labels == ("a", "b")
    if is_labelled:
        assert parts.data.schema.input_mean == RunFolder(source.path).read_schema().input_mean

    for layers, message in {
        "[backbone,backbon]": "has no 'backbon'. Did you mean 'backbone'",
        "[head]": "Their layers are backbone, decoder",
    }.items():
        with pytest.raises(UserError, match=message):
            start(*tune, FROM_RUN[0], f"model.init_layers={layers}")
    with pytest.raises(UserError, match="init_layers needs weights"):
        start(*tune, "model.init_layers=[backbone]")


def test_init_layers_refuses_an_output_layer_of_other_labels():
    _, x = array_run(np.arange(60) % 3)
    np.savez("data.npz", x=x, y=np.resize(["a", "b", "c"], 60))
    with pytest.raises(UserError, match="had other labels"):
        start(*ARRAYS, *FROM_RUN, "model.init_layers=['*']")


def test_a_runs_checkpoint_brings_that_steps_weights_and_the_preprocessing():
    x = np.random.default_rng(0).normal(50, 20, (60, 5)).astype(np.float32)
    np.savez("data.npz", x=x, y=np.arange(60) % 3)
    quick = [*ARRAYS, "trainer=stacked", "exporter=[]"]
    kept = ["trainer.max_steps=4", "checkpoint.keep_steps=[2]", "hydra.run.dir=long"]
    long = RunFolder(pipeline.train([*quick, *kept]).path)
    file = "long/checkpoints/step-000000002.ckpt"
    np.savez("data.npz", x=x + 7, y=np.arange(60) % 3)
    run = pipeline.train([*quick, f"model.init_from={file}", "optimizer.lr=0", kept[0]])
    weights = load_file(run.path / "model.safetensors")
    torch.testing.assert_close(weights, read_checkpoint_at(long, 2)["model"], rtol=0, atol=0)
    assert RunFolder(run.path).read_schema() == long.read_schema()
    assert run.result.parent.path == file
