"""The exported step, looped by ONNX Runtime or torch.export alone, against a plain loop."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

import pipeline

ROWS = 40
FROZEN_BIAS = "optimizer.groups=[{pattern: bias, freeze: true}]"


@pytest.fixture
def data(project):
    random = np.random.default_rng(0)
    x = (random.normal(size=(ROWS, 5)) * 3 + 7).astype(np.float32)
    np.savez("classes.npz", x=x, y=x[:, :3].argmax(1))
    np.savez("values.npz", x=x, y=x[:, 0] * 100.0 + random.normal(size=ROWS))
    return x


def export(file, *overrides):
    run = pipeline.train(
        [
            *("data=arrays", f"data.path={file}", "trainer.max_steps=2"),
            *("monitor=[]", "baseline=none", "exporter=train_step", *overrides),
        ]
    )
    return run, run.exports["final"]["train_step"]


def loop_onnx(folder, batches):
    """As docs/optimizers.md shows it."""
    session = onnxruntime.InferenceSession(folder / "step.onnx")
    state, losses = dict(np.load(folder / "state.npz")), []
    for batch in batches:
        *new, loss = session.run([*(f"new/{name}" for name in state), "loss"], state | batch)
        state = dict(zip(state, new, strict=True))
        losses.append(float(loss))
    return state, losses


def loop_program(folder, batches):
    step = torch.export.load(folder / "step.pt2").module()
    state, losses = {k: torch.tensor(v) for k, v in np.load(folder / "state.npz").items()}, []
    for batch in batches:
        results = step(state | {name: torch.tensor(value) for name, value in batch.items()})
        state = {name: results[f"new/{name}"] for name in state}
        losses.append(float(results["loss"]))
    return {name: value.numpy() for name, value in state.items()}, losses


def loop_torch(run, optimizer, batches, clip=None, l1=0.0):
    schema = json.loads((run.path / "schema.json").read_text())
    model, losses = run.model.train(), []
    for batch in batches:
        inputs = (batch["inputs"] - schema["input_mean"]) / schema["input_scale"]
        outputs, targets = model(torch.tensor(inputs).float()), torch.tensor(batch["targets"])
        if schema["task"] == "regression":
            targets = (targets - schema["target_mean"][0]) / schema["target_scale"][0]
            each = (outputs - targets.float()).square()[:, 0]
        else:
            each = functional.cross_entropy(outputs, targets, reduction="none")
        weights = torch.tensor(batch.get("weights", np.ones(len(each), np.float32)))
        loss = (each * weights).sum() / weights.sum()
        optimizer.zero_grad()
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        for group, rate in zip(optimizer.param_groups, batch["lr"], strict=True):
            group["lr"] = float(rate)
            for param in group["params"]:
                param.grad += l1 * param.detach().sign()
        optimizer.step()
        losses.append(loss.item())
    return losses


def batches_of(count, rates, **columns):
    """Of several sizes, with falling rates."""
    random = np.random.default_rng(1)
    return [
        {name: values[rows] for name, values in columns.items()}
        | {"lr": np.float32(rates) * np.float32(1 - index / count)}
        for index in range(count)
        for rows in [random.permutation(ROWS)[: 8 + index % 9]]
    ]


def assert_matches(outcome, model, losses):
    state, exported_losses = outcome
    np.testing.assert_allclose(exported_losses, losses, rtol=1e-4, atol=1e-6)
    assert state["step"] == len(losses)
    for name, value in model.state_dict().items():
        np.testing.assert_allclose(state[f"model/{name}"], value, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_a_hundred_steps_of_an_mlp_with_groups_batch_norm_and_clipping(data):
    groups = "optimizer.groups=[{pattern: head, lr: 0.02, weight_decay: 0}]"
    options = ["model.hidden=[8]", "model.batch_norm=true", "trainer.gradient_clip_val=0.5"]
    run, folder = export("classes.npz", groups, *options)
    described = json.loads((folder / "step.json").read_text())["groups"]
    assert described[1] == {"lr": 0.02, "parameters": ["head.weight", "head.bias"]}
    rates = [group["lr"] for group in described]
    batches = batches_of(100, rates, inputs=data, targets=np.load("classes.npz")["y"])
    *body, weight, bias = run.model.parameters()
    adamw = torch.optim.AdamW([{"params": body}, {"params": [weight, bias], "weight_decay": 0}])
    losses = loop_torch(run, adamw, batches, clip=0.5)
    assert_matches(loop_onnx(folder, batches), run.model, losses)
    assert_matches(loop_program(folder, batches), run.model, losses)


def test_a_hundred_steps_of_adam_follow_the_mean_gradient_and_keep_eps_where_it_is_zero(data):
    padded, labels = np.pad(data, [(0, 0), (0, 1)]), np.load("classes.npz")["y"]
    np.savez("padded.npz", x=padded, y=labels)
    run, folder = export("padded.npz", "model=linear", FROZEN_BIAS)
    batches = batches_of(100, [0.001], inputs=padded, targets=labels)
    adamw = torch.optim.AdamW([run.model.weight])
    losses = loop_torch(run, adamw, batches)
    outcome = loop_onnx(folder, batches)
    assert_matches(outcome, run.model, losses)
    # Adam's steps would hide a gradient of the wrong scale, but its average shows it.
    average = adamw.state[run.model.weight]["exp_avg"]
    np.testing.assert_allclose(outcome[0]["optimizer/weight/exp_avg"], average, atol=1e-5)


def test_a_hundred_steps_of_weighted_linear_regression_with_l1_and_a_frozen_bias(data):
    run, folder = export(
        "values.npz",
        *("model=linear", "exporter.train_step.row_weights=true", "optimizer=sgd"),
        *("optimizer.regularization=l1", "optimizer.weight_decay=0.001"),
        FROZEN_BIAS,
    )
    targets, weights = np.load("values.npz")["y"][:, None], np.linspace(1, 5, ROWS, dtype="f")
    batches = batches_of(100, [0.01], inputs=data, targets=targets, weights=weights)
    batches[0] = {name: values[:1] for name, values in batches[0].items()}
    sgd = torch.optim.SGD([run.model.weight], momentum=0.9)
    losses = loop_torch(run, sgd, batches, l1=0.001)
    assert_matches(loop_onnx(folder, batches), run.model, losses)


def test_dropout_draws_a_new_mask_at_each_step(data):
    plain_descent = ["optimizer=sgd", "optimizer.momentum=0"]
    _, folder = export("classes.npz", "model.hidden=[]", "model.dropout=0.5", *plain_descent)
    batch = {"inputs": data, "targets": np.load("classes.npz")["y"], "lr": np.float32([0])}
    for loop in (loop_onnx, loop_program):
        assert len(set(loop(folder, [batch] * 4)[1])) == 4


def test_an_optimizer_without_a_rule_is_refused_before_training(cli, project):
    outcome = cli("train", "exporter=train_step", "optimizer=adagrad")
    assert outcome.code == 2
    assert "optimizer=adagrad has none" in outcome.err
    assert not (project / "runs").exists()
