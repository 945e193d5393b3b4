"""What a plain module holds besides its parameters is kept, or the run is refused."""

from pathlib import Path

import pytest
import torch

import pipeline

PROJECT = """
import torch
from torch import nn


class Centred(nn.Linear):
    def __init__(self, in_features, outputs, kept=False):
        super().__init__(in_features, outputs)
        self.calls = 0
        if kept:
            self.register_buffer("centre", torch.zeros(()))
        else:
            self.centre = torch.zeros(())

    def forward(self, x):
        self.calls += 1
        if self.training:
            self.centre = self.centre + 0.01
        return super().forward(x - self.centre)


class Mixing(nn.Linear):
    def __init__(self, in_features, outputs, persistent=False):
        super().__init__(in_features, outputs)
        links = torch.eye(in_features).roll(1, 0).to_sparse()
        self.register_buffer("links", links, persistent=persistent)

    def forward(self, x):
        return super().forward(torch.sparse.mm(self.links, x.T).T)
"""


@pytest.fixture
def options(project):
    Path("stateful.py").write_text(PROJECT)
    rows = [f"{number % 7},{number * 0.37 % 1},{number % 2}" for number in range(60)]
    Path("rows.csv").write_text("\n".join(["a,b,y", *rows]))
    return ["data=table", "data.path=rows.csv", "data.target=y", "model=custom", "exporter=[]"]


def test_state_outside_the_state_dict_is_neither_scored_nor_served(options, cli):
    options = [*options, "model._target_=stateful.Centred", "trainer.max_steps=4"]
    commands = [["train", *options, "hydra.run.dir=lost"], ["resume", "lost"], ["eval", "lost"]]
    for command in [
        *commands,
        ["predict", "lost", "rows.csv", "-o", "out.csv"],
        ["export", "lost", "exporter=[onnx]"],
    ]:
        outcome = cli(*command)
        assert outcome.code != 0, command
        assert "outside its state_dict" in outcome.err, command
    assert pipeline.train([*options, "+model.kept=true"]).metrics["test"]["rows"]


def test_a_module_with_a_sparse_buffer_trains_and_resumes(options):
    options = [*options, "model._target_=stateful.Mixing", "objective=train/loss"]
    # Under Lightning's validation loop, the last checkpoint takes a copy of the model's tensors.
    options.append("trainer.num_sanity_val_steps=1")
    with pytest.raises(pipeline.UserError, match="'links' is sparse"):
        pipeline.train([*options, "+model.persistent=true"])
    whole = pipeline.train([*options, "trainer.max_steps=6"])
    begun = pipeline.train([*options, "trainer.max_steps=3"])
    resumed = pipeline.resume(begun, ["trainer.max_steps=6"])
    assert resumed.steps == 6
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
