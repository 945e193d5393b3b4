"""The monitors that study an optimizer: its state, its updates, and the sharpness."""

import numpy as np
import pytest
import torch
from plain_training import last_weights, save_rows
from torch.func import functional_call

import pipeline
from pipeline.components.models.build import build_model, load_data
from pipeline.components.monitors.sharpness import largest_eigenvalue
from pipeline.store.folder import RunFolder
from pipeline.store.journal import read_history

SHARPNESS = ["+monitor=sharpness", "monitor.sharpness.every_n_steps=3"]


def train(name, *overrides):
    pipeline.train([*overrides, "baseline=none", f"hydra.run.dir={name}"])
    return read_history(RunFolder(name).journal_file)


def test_the_largest_eigenvalue_is_the_most_positive_one():
    start = torch.randn(50, generator=torch.Generator().manual_seed(0))
    values = torch.linspace(-9, 2, 50)
    assert largest_eigenvalue(lambda v: values * v, start) == pytest.approx(2, rel=1e-3)
    assert largest_eigenvalue(torch.zeros_like, start) == 0
    assert np.isnan(largest_eigenvalue(lambda v: v * torch.inf, start))


def test_sharpness_equals_that_of_the_dense_hessian(project):
    shared = [*save_rows(), "trainer=stacked", "model.hidden=[5]", "data.batch_size=32"]
    history = train("run", *shared, *SHARPNESS, "trainer.max_steps=3")
    config = RunFolder("run").read_config()
    data = load_data(config)
    model, weights = build_model(config, data.schema).eval(), last_weights("run")
    [batch] = data.splits["train"].batches(pipeline.Plan(1000))

    def loss(flat):
        parts = zip(weights.items(), flat.split([w.numel() for w in weights.values()]), strict=True)
        params = {name: part.view_as(like) for (name, like), part in parts}
        outputs = functional_call(model, params, batch.inputs)
        return torch.nn.functional.cross_entropy(outputs, batch.targets)

    flat = torch.cat([value.flatten() for value in weights.values()])
    expected = float(torch.linalg.eigvalsh(torch.autograd.functional.hessian(loss, flat))[-1])
    assert history["sharpness/eigenvalue"] == [(3, pytest.approx(expected, rel=1e-3))]


def test_sharpness_rises_to_two_over_the_rate_and_hovers_there(project):
    x = np.linspace(-1, 1, 40, dtype=np.float32)[:, None]
    np.savez("wave.npz", x=x, y=np.sin(4 * x[:, 0]))
    (project / "smooth.py").write_text(
        "from torch import nn\n"
        "def net():\n"
        "    return nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(),"
        " nn.Linear(16, 1))\n"
    )
    data = ["data=arrays", "data.path=wave.npz", "data.validation=0", "data.test=0", "exporter=[]"]
    descent = ["optimizer=sgd", "optimizer.momentum=0", "optimizer.lr=0.14", "data.batch_size=40"]
    model = ["model=custom", "model._target_=smooth.net", "trainer=stacked"]
    watch = ["monitor=[sharpness]", "monitor.sharpness.every_n_steps=20", "trainer.max_steps=320"]
    history = train("run", *data, *descent, *model, *watch)
    products = [value for _, value in history["sharpness/times_lr"]]
    assert products[0] < 1
    assert products[-6:] == pytest.approx([2] * 6, rel=0.15)


@pytest.mark.parametrize(
    "overrides",
    [
        "trainer=stacked model.dropout=0.3 model.hidden=[8]",
        "trainer=lightning model=cnn model.channels=[2] model.hidden=[8]",
        "trainer=stacked data=text data.path=words.txt data.context_length=8 model.width=8",
    ],
)
def test_sharpness_leaves_training_as_it_is(project, overrides):
    (project / "words.txt").write_text(" ".join(map(str, range(500))))
    shared = [*overrides.split(), "exporter=[]", "trainer.max_steps=4", "data.batch_size=8"]
    shared += ["eval=[]", "objective=train/loss"]
    train("alone", *shared)
    history = train("watched", *shared, *SHARPNESS, "monitor.sharpness.rows=8")
    assert history["sharpness/eigenvalue"][0][1] > 0
    torch.testing.assert_close(last_weights("watched"), last_weights("alone"), rtol=0, atol=0)


@pytest.mark.parametrize("trainer", ["lightning", "stacked"])
def test_summaries_of_the_state_and_of_relative_updates(project, trainer):
    options = ["every_n_steps=1", "per_parameter=true", "optimizer_state=true"]
    options = [f"monitor.summaries.{text}" for text in (*options, "relative_updates=true")]
    shared = [*save_rows(), f"trainer={trainer}", "trainer.max_steps=2", "+monitor=summaries"]
    history = train("run", *shared, *options)
    first, second = ({key: dict(found).get(n) for key, found in history.items()} for n in (1, 2))
    for name in last_weights("run"):
        # Adam's first average is a tenth of the first gradient.
        gradient = first[f"summaries/gradient_norm/{name}"]
        assert first[f"summaries/state/exp_avg_norm/{name}"] == pytest.approx(gradient / 10, 1e-5)
        ratio = second[f"summaries/update_norm/{name}"] / first[f"summaries/weight_norm/{name}"]
        assert second[f"summaries/relative_update/{name}"] == pytest.approx(ratio)
    assert "summaries/state/step_norm" not in history
