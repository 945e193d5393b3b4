"""`make test-gpu` runs these, on whatever GPUs there are."""

import json
from pathlib import Path

import pytest
import torch
from faults import plan_fault
from plain_training import last_weights, save_rows

import pipeline

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU"),
]
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
DEVICE = "cuda" if torch.cuda.is_available() else "mps"
SHORT_SGD = [
    *("optimizer=sgd", "optimizer.lr=0.1", "model.dropout=0", "data.batch_size=16"),
    *("trainer.max_epochs=2", "trainer.gradient_clip_val=0.5"),
]
OWN = ["data=custom", "data._target_=mine.Loaders", "model=custom", "exporter=[]"]
ON_DEVICE = """
import mine


class Located(mine.Classifier):
    def test_step(self, batch, batch_idx):
        self.log("test_gpu", float(batch[0].device.index))
"""


@pytest.fixture
def mine(project):
    Path("mine.py").symlink_to(Path(__file__).with_name("users_project.py"))


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ([], 1e-4),
        pytest.param(["trainer.compile=true"], 1e-4, marks=cuda),
        (["trainer.precision=bf16-mixed"], 2e-2),
        (["trainer.precision=bf16-true"], 5e-2),
        (["trainer.precision=16-mixed"], 5e-3),
        pytest.param(["trainer.devices=2"], 1e-4, marks=two_gpus),
        pytest.param(["trainer.devices=2", "trainer.strategy=fsdp"], 1e-4, marks=two_gpus),
    ],
)
def test_the_gpu_matches_the_cpu_and_exports_whole_weights(project, capfd, overrides, tolerance):
    options = [*save_rows()[:2], *SHORT_SGD]
    on_gpu = pipeline.train([*options, *overrides])
    assert f"on {DEVICE}" in capfd.readouterr().out
    on_cpu = pipeline.train([*options, "exporter=[]", "trainer.accelerator=cpu"])
    assert set(on_gpu.exports["final"]) == {"torch", "onnx", "mlflow"}
    weights = last_weights(on_gpu.path), last_weights(on_cpu.path)
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["trainer.precision=16-mixed"],
        pytest.param(["trainer.devices=2", "trainer.strategy=fsdp"], marks=two_gpus),
    ],
)
def test_a_resume_on_the_gpu_keeps_its_dropout(cli, more):
    assert_resumes(cli, [*save_rows(), *SHORT_SGD, "model.dropout=0.3", *more])


def test_a_users_module_resumes_on_the_gpu(cli, mine):
    model = ["model._target_=mine.Classifier", "+model.dropout=0.3", "+data.augmented=true"]
    assert_resumes(cli, [*OWN, *model, "trainer.max_epochs=2"])


def assert_resumes(cli, options):
    plan_fault("never", "raise")
    options = [*options, "+monitor=fault"]
    whole = pipeline.train(options)
    plan_fault(8, "raise")
    assert cli("train", *options, "checkpoint.every_n_steps=5", "hydra.run.dir=cut").code == 1
    assert cli("resume", "cut").code == 0
    torch.testing.assert_close(last_weights("cut"), last_weights(whole.path))


def test_a_sweep_trains_on_the_gpu_though_its_data_has_started_it(spawn, mine):
    Path("eager.py").write_text(
        f"import mine, torch\ntorch.ones(1).to('{DEVICE}')\nrows = mine.Noisy\n"
    )
    options = ["data=custom", "data._target_=eager.rows", "trainer.max_epochs=2", "exporter=[]"]
    sweep = spawn("train", "-m", *options, "optimizer.lr=0.01,0.1", "hydra.sweep.dir=sweep")
    assert sweep.wait() == 0, sweep.output
    trial = json.loads(Path("sweep/1/result.json").read_text())
    alone = pipeline.train([*options, "optimizer.lr=0.1"])
    assert trial["objective"] == pytest.approx(alone.objective, rel=1e-4)
    assert f"on {DEVICE}" in Path("sweep/1/output.log").read_text()


@two_gpus
def test_the_final_scores_use_the_gpu_that_was_named(mine):
    Path("located.py").write_text(ON_DEVICE)
    options = ["model._target_=located.Located", "trainer.max_epochs=1", "trainer.devices=[1]"]
    assert pipeline.train([*OWN, *options]).metrics["test"]["gpu"] == 1
