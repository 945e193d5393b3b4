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


@pytest.mark.parametrize("prefix", ["", "net.", "net._orig_mod."])
def test_a_lightning_checkpoint_brings_its_weights_and_runs_no_code(prefix):
    source, _ = array_run(np.arange(60) % 3)
    settings = AttributeDict(
        config=OmegaConf.create({"sizes": [1, 2]}),
        optimizer=functools.partial(torch.optim.Adam, lr=np.float64(0.1)),
        net=source.model,
        tags={"a"},
        other=Announces(),
    )
    state = source.model.state_dict(prefix=prefix)
    torch.save({"state_dict": state, "hyper_parameters": settings}, "last.ckpt")
    parts = start(*ARRAYS, "seed=1", "model.init_from=last.ckpt")
    assert changed(parts.model, source.model) == []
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
