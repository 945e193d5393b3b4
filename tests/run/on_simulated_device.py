"""Whole runs on the simulated device. test_devices.py runs this file in a process of its own."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import simulated_device
import torch
from faults import plan_fault
from PIL import Image
from plain_training import assert_same_run, last_weights, save_rows
from repository import ROOT

import pipeline
from pipeline.components.models.build import load_data
from pipeline.components.trainers.supervisor import RunSupervisor
from pipeline.core.config.compose import Composer
from pipeline.core.plugin.registry import discover
from pipeline.run import RunJob, train_together
from pipeline.run.saved.evaluate import evaluate_run
from pipeline.run.saved.predict import Predictor
from pipeline.store.folder import RunFolder
from pipeline.testing import assert_passes
from pipeline.testing.suite import Subject
from pipeline.testing.training import TrainerChecks

simulated_device.install()

SHORT = ["trainer.max_steps=6", "data.batch_size=8", "exporter=[]"]
MLP = ["model.hidden=[8]"]
OWN = ["data=custom", "data._target_=mine.Loaders", "model=custom", "exporter=[]"]
CPU = "trainer.accelerator=cpu"
# These exporters take only one kind of model, and are run with it.
SPECIAL_EXPORTERS = ("lightning", "huggingface")
SETTINGS = {
    "custom": ["optimizer._target_=torch.optim.RMSprop"],
    "lbfgs": ["optimizer.max_iter=2"],
}


def registered(kind):
    """Returns the plugins' names, but for the optimizers that a user's project brings along."""
    return sorted(discover().components[kind].keys() - {"from_model", "lightning_cli"})


@pytest.fixture(autouse=True)
def steps(project, monkeypatch):
    """Makes the device the machine's GPU. Lists each update's device and reads to the host."""
    monkeypatch.setattr("pipeline.components.trainers.gradient_spec.present_gpus", lambda: ["sim"])
    stacks = "pipeline.components.trainers.stacked.gradients"
    monkeypatch.setattr(f"{stacks}.from_dlpack", simulated_device.from_dlpack)
    monkeypatch.setattr(torch, "Generator", simulated_device.Generator)
    Path("mine.py").symlink_to(Path(__file__).with_name("users_project.py"))
    seen, usual_step = [], RunSupervisor.step

    def step(supervisor, report, **options):
        stops = usual_step(supervisor, report, **options)
        device = next(supervisor._model.parameters()).device.type
        # The progress line reads the loss whenever the clock says so, which may be at any step.
        reads = [calls for calls in simulated_device.reads if not shows_progress(calls)]
        seen.append((report, device, reads))
        simulated_device.reads.clear()
        return stops

    monkeypatch.setattr(RunSupervisor, "step", step)
    simulated_device.operations.clear()
    return seen


def shows_progress(calls):
    return any((Path(call.filename).name, call.name) == ("progress.py", "_show") for call in calls)


def assert_stayed_on_device(steps):
    """Steps 4 and 5 are past the checks at the start, and before any evaluation or log."""
    assert {device for _, device, _ in steps} == {"sim"}
    plain = [reads for report, _, reads in steps if report.step in (4, 5)]
    assert plain
    assert not any(plain), "".join(next(filter(None, plain))[0].format())


def ran_on_device():
    ran = bool(simulated_device.operations)
    simulated_device.operations.clear()
    return ran


def assert_answers_as_on_the_cpu(run, rows):
    folder = RunFolder(run.path)
    ran_on_device()
    on_cpu = Predictor(folder, "cpu").frame(rows)
    assert not ran_on_device()
    pd.testing.assert_frame_equal(run.predict(rows), on_cpu, atol=1e-5)
    assert ran_on_device()
    assert evaluate_run(folder)["test"] == pytest.approx(run.metrics["test"], abs=1e-5)
    assert ran_on_device()


def test_the_device_refuses_what_a_gpu_refuses_and_counts_reads():
    values = torch.ones(2, device="sim")
    for mix in (lambda: values + torch.ones(2), lambda: torch.zeros(()).add_(values[0])):
        with pytest.raises(RuntimeError, match="same device"):
            mix()
    with pytest.raises(TypeError):
        values.numpy()
    simulated_device.reads.clear()
    doubled = values * torch.tensor(2.0)
    assert not simulated_device.reads
    assert (doubled.tolist(), doubled[0].item(), bool(doubled[1])) == ([2, 2], 2, True)
    assert len(simulated_device.reads) == 3
    assert (torch.arange(3, device="sim") % 2).tolist() == [0, 1, 0]


@pytest.mark.parametrize("trainer", registered("trainer"))
def test_each_trainer_gives_the_weights_that_it_gives_on_the_cpu(steps, trainer):
    options = [*save_rows(), *SHORT, f"trainer={trainer}", "model=linear"]
    run = pipeline.train(options)
    if not Composer().config(options).trainer.can_use_gpus():
        assert not ran_on_device()
        return
    assert_stayed_on_device(steps)
    on_cpu = pipeline.train([*options, CPU])
    torch.testing.assert_close(last_weights(run.path), last_weights(on_cpu.path))


@pytest.mark.parametrize("optimizer", registered("optimizer"))
def test_each_optimizer(steps, optimizer):
    Path("plugins").mkdir()
    for file in ROOT.glob("plugins/*.py"):
        shutil.copy(file, "plugins")
    options = [*save_rows(), *SHORT, *MLP, f"optimizer={optimizer}", *SETTINGS.get(optimizer, [])]
    assert pipeline.train([*options, "~eval.test", "baseline=none"]).steps == 6
    if optimizer != "lbfgs":  # It compares losses on the host, as it does in plain PyTorch.
        assert_stayed_on_device(steps)


def test_every_modifier_with_clipping(steps):
    modifiers = f"modifier=[{','.join(registered('modifier'))}]"
    pipeline.train([*save_rows(), *SHORT, *MLP, modifiers, "trainer.gradient_clip_val=0.1"])
    assert_stayed_on_device(steps)


def test_every_monitor_and_exporter(steps):
    monitors = ",".join(registered("monitor"))
    for_any_model = [name for name in registered("exporter") if name not in SPECIAL_EXPORTERS]
    chosen = [f"monitor=[{monitors}]", f"exporter=[{','.join(for_any_model)}]"]
    # Each monitor that measures now and then does so at the last step.
    options = [
        f"monitor.{name}.every_n_steps=6"
        for name, monitor in discover().components["monitor"].items()
        if "every_n_steps" in monitor.spec.model_fields
    ]
    options += ["monitor.summaries.optimizer_state=true", "monitor.summaries.relative_updates=true"]
    options += ["monitor.sharpness.rows=8", "exporter.train_step.onnx=false"]
    run = pipeline.train([*save_rows()[:2], *SHORT[:2], *MLP, *chosen, *options])
    assert_stayed_on_device(steps)
    assert sorted(run.exports["final"]) == for_any_model
    assert "summaries/update_norm" in run.history


def table(*columns):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(100, 2)), columns=["a", "b"])
    frame = frame.assign(kind=random.choice(list("xyz"), 100), w=random.random(100) + 0.5)
    frame = frame.assign(amount=frame.a * 2, p=(frame.a > 0) * 1, q=(frame.b > 0) * 1)
    frame.to_csv("rows.csv", index=False)
    return ["data=table", "data.path=rows.csv", "data.weight=w", *columns, *MLP], frame[:5]


def images():
    random = np.random.default_rng(0)
    for number in range(70):
        Path(f"pictures/{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = random.integers(256, size=(6, 6), dtype=np.uint8)
        Image.fromarray(pixels).save(f"pictures/{number % 2}/{number}.png")
    options = ["data=images", "data.path=pictures", "data.crop=1", "data.flip=true"]
    return [*options, "model=cnn", "model.channels=[2]", *MLP], "pictures"


def text():
    Path("text.txt").write_text(" ".join(map(str, range(250))))
    options = ["data=text", "data.path=text.txt", "data.context_length=8"]
    return [*options, "model.layers=1", "model.width=8"], ["12 13"]


DATA = {
    "classes in a table": lambda: table("data.target=kind", "data.class_weights=balanced"),
    "amounts in a streamed table": lambda: table("data.target=amount", "data.stream=true"),
    "several labels": lambda: table("data.target=[p,q]", "data.task=multilabel"),
    "images": images,
    "text": text,
    "a dataset": lambda: (["data=custom", "data._target_=mine.Noisy", *MLP], np.ones((3, 6))),
    "batch hooks": lambda: (["data=custom", "data._target_=mine.Hooked", *MLP], np.ones((3, 6))),
}


@pytest.mark.parametrize("kind", DATA)
def test_each_task_and_kind_of_data_trains_and_answers(steps, kind):
    options, rows = DATA[kind]()
    limits = SHORT[::2] if kind == "batch hooks" else SHORT
    run = pipeline.train([*options, *limits])
    assert_stayed_on_device(steps)
    assert_answers_as_on_the_cpu(run, rows)


def test_a_pretrained_model_on_free_text(steps, project):
    """transformers refuses this device if it is allowed to look for kernels on the hub."""
    from tiny_models import save_models, write_reviews

    save_models(project)
    rows = write_reviews()[:3]
    model = ["model=huggingface", "model.pretrained=bert", "model.tune=head"]
    data = [
        "data=table",
        "data.path=reviews.csv",
        "data.target=mood",
        "data.exclude=[reply,score,stars]",
    ]
    run = pipeline.train([*model, *data, *SHORT[:2], "exporter=[huggingface]"])
    assert_stayed_on_device(steps)
    assert_answers_as_on_the_cpu(run, rows)


def test_rows_that_do_not_fit_stay_on_the_host(steps, monkeypatch):
    monkeypatch.setattr(torch.sim, "free_bytes", 0)
    metrics = "eval.test.metrics=[accuracy,f1,auroc]"
    run = pipeline.train([*save_rows(), *SHORT, *MLP, metrics])
    assert_stayed_on_device(steps)
    assert 0 <= run.metrics["test"]["auroc"] <= 1


@pytest.mark.parametrize("loss", ["functional.cross_entropy", "CrossEntropyLoss"])
def test_a_loss_takes_its_weights_along(steps, loss):
    chosen = [f"+model.loss._target_=torch.nn.{loss}", "+model.loss.weight=[1,2,3]"]
    pipeline.train([*save_rows(), *SHORT, *MLP, *chosen])
    assert_stayed_on_device(steps)


@pytest.mark.parametrize("is_own", [False, True])
def test_16_bit_weights_are_scored_in_16_bits(is_own):
    own = [*OWN, "model._target_=mine.Classifier", SHORT[0]]
    options = own if is_own else [*save_rows(), *SHORT, *MLP]
    run = pipeline.train([*options, "trainer.precision=bf16-true"])
    evaluate_run(RunFolder(run.path))
    products = {dtype for name, dtype in simulated_device.operations if name == "addmm"}
    assert products == {torch.bfloat16}


@pytest.mark.parametrize("model", [[], ["model.batch_norm=true"]], ids=["by hand", "by vmap"])
def test_a_stack_of_trials(steps, model):
    options = [*save_rows(), *SHORT, *MLP, *model, "trainer=stacked", "model.dropout=0.2"]
    configs = [Composer().config([*options, f"seed={seed}"]) for seed in range(2)]
    data = load_data(configs[0])
    jobs = [RunJob(config, Path(f"{config.seed}").absolute(), data) for config in configs]
    assert [result.error for _, result in train_together(jobs)] == [None, None]
    assert_stayed_on_device(steps)


@pytest.mark.parametrize("kind", ["lightning", "stacked", "a user's module"])
def test_a_resume_is_exact(cli, steps, kind):
    if kind == "a user's module":
        options = [*OWN, "model._target_=mine.Classifier", "+model.dropout=0.3", SHORT[0]]
    else:
        options = [*save_rows(), *SHORT, *MLP, "model.dropout=0.3", f"trainer={kind}"]
    plan_fault("never", "raise")
    whole = pipeline.train([*options, "+monitor=fault"])
    assert_stayed_on_device(steps)
    plan_fault(4, "raise")
    cut = [*options, "+monitor=fault", "checkpoint.every_n_steps=3", "hydra.run.dir=cut"]
    assert "the planned fault" in cli("train", *cut).err
    resumed = cli("resume", "cut")
    assert resumed.code == 0, resumed.err
    assert_same_run("cut", whole.path)


def test_a_users_module_with_batch_hooks_trains_answers_and_exports(steps):
    own = ["data=custom", "data._target_=mine.Hooked", "model=custom"]
    run = pipeline.train([*own, "model._target_=mine.Classifier", SHORT[0], "exporter=[lightning]"])
    assert_stayed_on_device(steps)
    assert_answers_as_on_the_cpu(run, np.ones((3, 6)))
    exported = torch.load(run.exports["final"]["lightning"])
    assert all(weights.is_cpu for weights in exported["state_dict"].values())


def test_a_run_from_a_gpu_answers_where_there_is_none(cli, monkeypatch):
    run = pipeline.train([*save_rows(), *SHORT, *MLP, "trainer.accelerator=gpu"])
    monkeypatch.setattr("pipeline.components.trainers.gradient_spec.present_gpus", list)
    assert cli("eval", run.path).code == 0
    refused = cli("predict", run.path, "rows.npz", "-o", "out.csv", "--accelerator", "gpu")
    assert (refused.code, "--accelerator=gpu" in refused.err) == (2, True)


def test_online_training(steps):
    random = np.random.default_rng(0)
    with pipeline.OnlineTrainer([*MLP, "exporter=[]"], classes=2, minibatch_size=4) as trainer:
        for number in range(24):
            trainer.train_on_example(random.normal(size=3), number % 2)
    assert_stayed_on_device(steps)


def test_the_plugin_checks_take_the_device_only_on_request(steps, tmp_path):
    subject = Subject(Composer(), "trainer", "lightning", save_rows(), tmp_path)
    assert TrainerChecks(subject).config.trainer.device_type() == "cpu"
    options = [*save_rows(), "trainer.max_steps=8", "trainer.accelerator=gpu", "optimizer.lr=0.05"]
    assert_passes("model=linear", options)
    assert {device for _, device, _ in steps} == {"sim"}
