import pytest
import torch
from faults import plan_fault
from plain_training import last_weights, save_rows

import pipeline

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
SHORT_SGD = [
    *("optimizer=sgd", "optimizer.lr=0.1", "model.dropout=0", "data.batch_size=16"),
    *("trainer.max_epochs=2", "trainer.gradient_clip_val=0.5"),
]


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ([], 1e-4),
        (["trainer.compile=true"], 1e-4),
        (["trainer.precision=bf16-mixed"], 2e-2),
        (["trainer.precision=16-mixed"], 5e-3),
        pytest.param(["trainer.devices=2"], 1e-4, marks=two_gpus),
        pytest.param(["trainer.devices=2", "trainer.strategy=fsdp"], 1e-4, marks=two_gpus),
    ],
)
def test_the_gpu_matches_the_cpu_and_exports_whole_weights(project, capfd, overrides, tolerance):
    options = [*save_rows()[:2], *SHORT_SGD]
    on_gpu = pipeline.train([*options, *overrides])
    assert "on cuda" in capfd.readouterr().out
    on_cpu = pipeline.train([*options, "exporter=[]", "trainer.accelerator=cpu"])
    assert set(on_gpu.exports["final"]) == {"torch", "onnx", "mlflow"}
    weights = last_weights(on_gpu.path), last_weights(on_cpu.path)
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


def test_a_resume_on_the_gpu_keeps_its_dropout(cli):
    plan_fault("never", "raise")
    options = [*save_rows(), *SHORT_SGD, "model.dropout=0.3", "+monitor=fault"]
    whole = pipeline.train(options)
    plan_fault(8, "raise")
    assert cli("train", *options, "checkpoint.every_n_steps=5", "hydra.run.dir=cut").code == 1
    assert cli("resume", "cut").code == 0
    torch.testing.assert_close(last_weights("cut"), last_weights(whole.path))
