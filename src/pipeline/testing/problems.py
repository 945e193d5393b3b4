"""Small problems on which an optimizer is driven as the trainer drives it."""

import tempfile
from collections import OrderedDict
from typing import Any, Self

import torch
from torch import Tensor, nn

from pipeline.components.data.randomness import seed_everything
from pipeline.components.optim.build import build_update, evaluating
from pipeline.components.optim.roles import Roles, Setup
from pipeline.core.plugin.data import Batch
from pipeline.core.plugin.optimizer import OptimizerSpec
from pipeline.store.checkpoints import read_checkpoint, write_checkpoint
from pipeline.store.folder import RunFolder
from pipeline.testing.suite import require

ROWS, FEATURES = 64, 8


def network(width: int = 16) -> nn.Module:
    layers = {
        "first": nn.Linear(FEATURES, width),
        "bend": nn.Tanh(),
        "hidden": nn.Linear(width, width),
        "bend_again": nn.Tanh(),
        "head": nn.Linear(width, 2),
    }
    model = nn.Sequential(OrderedDict(layers))
    for param in model.parameters():  # Some optimizers train only the small weights.
        param.detach().view(-1)[0] /= 1000
    return model


def through_checkpoint(state: dict[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(scratch)
        unsafe = write_checkpoint(folder, {"step": 0, "model": {}, "trainer": state}, keep=1)
        require(not unsafe, f"Its state holds {', '.join(unsafe)}, so a resume needs --trust.")
        return (read_checkpoint(folder) or {})["trainer"]


class Problem:
    """Least squares on fixed rows. Two problems of one shape start from the same weights."""

    def __init__(
        self,
        spec: OptimizerSpec,
        shape: str = "network",
        width: int = 16,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        seed_everything(0)
        self.inputs = torch.randn(ROWS, FEATURES)
        self.targets = (self.inputs @ torch.randn(FEATURES, 2) / FEATURES**0.5 + 0.5).to(dtype)
        self.inputs = self.inputs.to(dtype)
        self.model = nn.Linear(FEATURES, 2) if shape == "convex" else network(width)
        if shape == "sparse":
            self.inputs = torch.arange(ROWS)
            self.model = nn.Sequential(nn.Embedding(ROWS, FEATURES, sparse=True), self.model)
        roles = Roles(self.model.to(dtype), lambda: self.inputs)
        self.setup = Setup(
            model=self.model, roles=roles, count_steps=lambda: 10**4, task="regression"
        )
        self.update = build_update(spec, self.model, setup=self.setup)
        self.steps = 0
        self.optimizer = self.update.optimizer
        self.loss_scale = 1.0

    @torch.enable_grad()
    def train(self, steps: int) -> Self:
        for _ in range(steps):
            self.update.step(lambda: self.loss_scale * self.loss())
            self.steps += 1
            if self.update.hook:
                self.update.hook(Batch(self.inputs, self.targets, None, ROWS, ROWS), self.steps)
        return self

    @torch.no_grad()
    def losses_around(self, steps: int) -> tuple[float, float]:
        """Returns the loss before and after this many steps."""
        before = float(self.loss())
        with evaluating(self.train(steps).optimizer):
            return before, float(self.loss())

    def steps_on_a_slope(self, steps: int) -> list[float]:
        """Returns the length of each step while the gradient stays the same."""
        sizes, slope = [], torch.randn_like(self.weights())
        for _ in range(steps):
            before = self.weights()
            self.update.step(lambda: nn.utils.parameters_to_vector(self.model.parameters()) @ slope)
            sizes.append(float((self.weights() - before).norm()))
        return sizes

    def weights(self, layer: str = "") -> Tensor:
        return nn.utils.parameters_to_vector(self.model.get_submodule(layer).parameters()).detach()

    def loss(self) -> Tensor:
        return nn.functional.mse_loss(self.model(self.inputs), self.targets)
