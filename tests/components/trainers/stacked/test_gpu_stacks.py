import pytest
import torch
from components.trainers.stacked.stacking import alone, assert_close, jobs, together
from plain_training import save_rows

needs_gpu = pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
pytestmark = [pytest.mark.gpu, needs_gpu]
ON_GPU = "trainer.accelerator=gpu"


@pytest.mark.parametrize(
    "model",
    [
        ["model.hidden=[8,5]"],
        ["model.hidden=[8,5]", "model.batch_norm=true"],
        ["model=cnn", "model.channels=[2]"],
    ],
)
def test_a_stack_on_the_gpu_matches_each_trial_on_the_cpu(project, model):
    save_rows()
    trials = [
        ["seed=1", "optimizer=sgd", "trainer.gradient_clip_val=0.5"],
        ["seed=2", "optimizer=sgd", "optimizer.lr=0.1", "trainer.max_steps=4"],
        ["seed=3", "optimizer=adagrad"],
    ]
    listed = jobs(trials, [*model, ON_GPU, "trainer.batched=true"])
    assert [result.status for result in together(listed)] == ["finished"] * 3
    for job, overrides in zip(listed, trials, strict=True):
        assert_close(job.path, alone(overrides, [*model, "trainer.accelerator=cpu"]), 1e-3)


def test_dropout_on_the_gpu_does_not_depend_on_the_neighbours(project):
    save_rows()
    trials = [["seed=1", "model.dropout=0.5"], ["seed=2", "model.dropout=0.1"]]
    listed = jobs(trials, [ON_GPU, "optimizer=sgd"])
    together(listed)
    assert_close(listed[1].path, alone(trials[1], [ON_GPU, "optimizer=sgd"]), 1e-4)
