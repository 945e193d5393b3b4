"""Small networks, their data, and the plain PyTorch loop that runs are compared with."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from pipeline.components.optim.build import build_update, evaluating
from pipeline.components.optim.roles import Roles, Setup

ROWS = 41
_random = np.random.default_rng(0)
X = _random.normal(size=(ROWS, 4)).astype(np.float32)
Y = X[:, :3].argmax(1)
WEIGHTS = _random.uniform(0.2, 3, ROWS).astype(np.float32)


class Net(nn.Module):
    def __init__(self, norm=False, sparse=False):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.table = nn.Embedding(2, 4, sparse=True) if sparse else None
            self.first = nn.Linear(4, 6)
            self.norm = nn.BatchNorm1d(6) if norm else nn.Identity()
            self.second = nn.Linear(6, 5)
            self.head = nn.Linear(5, 3)

    def forward(self, x):
        if self.table:
            x = x + self.table((x[:, 0] > 0).long())
        return self.head(self.second(self.norm(self.first(x)).tanh()).tanh())


def setup_of(net, **how):
    return Setup(model=net, roles=Roles(net, lambda: torch.from_numpy(X[:3])), **how)


def batches(size, steps):
    starts = range(0, ROWS, size)
    return [slice(start, start + size) for start in [*starts] * steps][:steps]


def loss_of(net, rows, weighted=False):
    each = functional.cross_entropy(
        net(torch.from_numpy(X[rows])),
        torch.from_numpy(Y[rows]),
        reduction="none" if weighted else "mean",
    )
    weights = torch.from_numpy(WEIGHTS[rows])
    return (each * weights).sum() / weights.sum() if weighted else each


def loop(net, optimizer, update=None, *, size=16, steps=8, weighted=False):
    """`update(closure)` takes the place of one backward pass and a bare `step()`."""
    for rows in batches(size, steps):

        @torch.enable_grad()
        def closure(rows=rows, **how):
            optimizer.zero_grad()
            loss = loss_of(net, rows, weighted)
            loss.backward(**how)
            return loss

        if update:
            update(closure)
        else:
            closure()
            optimizer.step()
    return net


def stepped(spec, steps=8, resume_at=None, sparse=False, **how):
    """Returns the weights that our update step gives, with no run around it."""
    net = Net(sparse=sparse)
    update = build_update(spec, net, setup=setup_of(net, **how))
    for step, rows in enumerate(batches(16, steps)):
        if step == resume_at:
            weights, state = copy.deepcopy((net.state_dict(), update.optimizer.state_dict()))
            update = build_update(spec, net, setup=setup_of(net, **how))
            net.load_state_dict(weights)
            update.optimizer.load_state_dict(state)
        update.step(lambda rows=rows: loss_of(net, rows))
    with evaluating(update.optimizer):
        return copy.deepcopy(dict(net.state_dict()))


def assert_same(weights, net, tolerance=1e-6):
    torch.testing.assert_close(weights, dict(net.state_dict()), atol=tolerance, rtol=0)
    assert not torch.equal(weights["head.weight"], Net(sparse=bool(net.table)).head.weight)
