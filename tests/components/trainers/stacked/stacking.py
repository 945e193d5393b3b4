"""Models and optimizers for the tests of stacks, and the ways to train a list of trials."""

import itertools
import random
from pathlib import Path

import torch
from plain_training import last_weights
from torch import nn

from pipeline import run
from pipeline.components.models.build import load_data
from pipeline.core.config.compose import Composer

# 81 training rows: two whole batches, and one of 17.
COMMON = ["data=arrays", "data.path=rows.npz", "exporter=[]", "data.batch_size=32"]
COMMON += ["trainer=stacked", "trainer.max_epochs=3", "monitor=[]", "~eval.test", "baseline=none"]
_numbers = itertools.count()


def jobs(trials, common=()):
    composer = Composer()
    configs = [
        composer.config(list({t.partition("=")[0]: t for t in [*COMMON, *common, *own]}.values()))
        for own in trials
    ]
    data = load_data(configs[0])
    return [run.RunJob(config, Path(f"run{next(_numbers)}"), data) for config in configs]


def together(listed):
    results = dict(run.train_together(listed))
    return [results[job] for job in listed]


def alone(own=(), common=()):
    (job,) = jobs([own], common)
    run.execute(job)
    return job.path


def assert_close(first, second, tolerance=1e-5):
    torch.testing.assert_close(last_weights(first), last_weights(second), rtol=0, atol=tolerance)


class Gated(nn.Module):
    """With tied weights, a buffer drawn from the seed, and functions that round by position."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.gate, self.head = nn.Linear(6, 7), nn.Linear(6, 7), nn.Linear(7, 3)
        self.gate.bias, self.dropout = self.first.bias, dropout
        self.register_buffer("shift", torch.randn(7))

    def forward(self, x):
        hidden = nn.functional.silu(self.first(x)) * self.gate(x).sigmoid() + self.shift
        return self.head(nn.functional.dropout(hidden, self.dropout, self.training))


class Turned(nn.Linear):
    """Its weights lie in memory by columns."""

    def __init__(self):
        super().__init__(6, 3)
        self.weight = nn.Parameter(torch.randn(6, 3).T)


class Projected(nn.Linear):
    """Each seed draws another tensor, which is in an attribute or hidden in a function."""

    def __init__(self, hidden):
        super().__init__(6, 3)
        matrix = torch.randn(6, 6)
        self.projection = (lambda: matrix) if hidden else matrix

    def forward(self, x):
        matrix = self.projection() if callable(self.projection) else self.projection
        return super().forward(x @ matrix)


class Constrained(nn.Linear):
    """Shrinks its weights in place at each step."""

    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        if self.training:
            with torch.no_grad():
                self.weight.mul_(0.9)
        return super().forward(x)


class Repeated(nn.Sequential):
    def __init__(self):
        block = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh())
        super().__init__(block, block, nn.Linear(6, 3))


def _double_gradient(param):
    param.grad *= 2


class Awkward(nn.Linear):
    def __init__(self, habit):
        super().__init__(6, 3)
        self.habit, self.calls, self.listed = habit, 0, [self.bias]
        if habit == "hooks_weights":
            self.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        if habit == "hooks_sums":
            self.weight.register_post_accumulate_grad_hook(_double_gradient)

    def forward(self, x):
        if self.habit == "lists":
            x = x + self.listed[0].sum()
        if self.habit == "hooks_outputs" and (outputs := super().forward(x)).requires_grad:
            outputs.register_hook(lambda grad: grad * 2)
            return outputs
        if self.training and self.habit == "counts":
            self.calls += 1
            x = x * (1 + 1 / self.calls)
        if self.training and self.habit == "draws":
            x = x * random.uniform(0.5, 1)
        if self.training and self.habit == "noise":
            x = x + torch.randn_like(x)
        if self.habit == "branches" and x.mean() > 0:
            x = x * 2
        return super().forward(x)


class Remembering(torch.optim.Optimizer):
    """Keeps the gradient itself, replaces the weights' tensor, and draws noise."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                before = self.state[param].get("before", 0)
                noise = torch.randn_like(param) / 100
                param.data = param.data - group["lr"] * (param.grad + before / 2 + noise)
                self.state[param]["before"] = param.grad
