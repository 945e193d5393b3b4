"""Holds every optimizer class of three packages, run as `optimizer=custom`, against a plain loop.

    python benchmarks/optimizer_zoo.py [--check] [NAME ...]

Each class gets its own defaults, and trains a small network twice from the same weights: through
the update step that all trainers share, and in a loop written as its authors' instructions say. It
"agrees" if every weight ends within 1e-6. With --check it gets `pipeline check` instead.
"""

import argparse
import contextlib
import inspect
import io
import os
import random
import tempfile
import warnings
from collections import Counter

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

import numpy as np
import pytorch_optimizer
import schedulefree
import torch
from torch import nn

import pipeline
from pipeline.components.optim.build import build_update, evaluating
from pipeline.components.optim.roles import Roles, Setup
from pipeline.components.optim.specs import CustomOptimizer
from pipeline.testing import check

PACKAGES = (torch.optim, pytorch_optimizer, schedulefree)
TOLERANCE = 1e-6
INPUTS = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)

# What the classes' own documentation asks of a loop, where that is more than a bare `step()`.
MARKED_GROUPS = {"Muon", "AdaMuon", "AdaGO", "NorMuon", "DistributedMuon", "MuonClip"}
MATRICES_ONLY = (torch.optim.Muon, pytorch_optimizer.SpectralSphere)
NEEDS_GRAPH = {"AdaHessian", "SophiaH"}
GRADIENT_THEN_CLOSURE = {"SAM", "LookSAM", "FriendlySAM", "BSAM"}
CLOSURE_ONLY = {"LBFGS", "AliG", "WSAM", "EmoNavi"}


def classes(package):
    """Returns the public classes with a `step` and a `zero_grad`, which leaves out schedulers."""
    return {
        name: value
        for name, value in sorted(vars(package).items())
        if inspect.isclass(value)
        and value is not torch.optim.Optimizer
        and all(hasattr(value, method) for method in ("step", "zero_grad"))
    }


def seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def network():
    seed()
    return nn.Sequential(
        nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)
    )


def loss_of(net):
    return nn.functional.cross_entropy(net(INPUTS), LABELS)


def weights_of(net):
    return nn.utils.parameters_to_vector(net.parameters()).detach()


def plain_optimizers(kind, net):
    hidden = [net[0].weight, net[2].weight]
    rest = [net[0].bias, net[2].bias, *net[4].parameters()]
    arguments = list(inspect.signature(kind).parameters)
    if kind in MATRICES_ONLY:
        return [kind(hidden), torch.optim.AdamW(rest, weight_decay=0)]
    if kind.__name__ in MARKED_GROUPS:
        return [kind([{"params": hidden, "use_muon": True}, {"params": rest, "use_muon": False}])]
    if arguments[0] in ("optimizer", "base"):
        # These wrappers share their base's state, which AdamW cannot work with.
        base = torch.optim.SGD if kind.__module__.startswith("schedulefree") else torch.optim.AdamW
        return [kind(base(net.parameters()))]
    given = {"model": net, "params": list(net.parameters()), "base_optimizer": torch.optim.AdamW}
    return [kind(*(given[name] for name in arguments[:3] if name in given))]


def plain_loop(kind, steps):
    net, name = network(), kind.__name__
    optimizers = plain_optimizers(kind, net)
    averaging = [optimizer for optimizer in optimizers if hasattr(optimizer, "eval")]

    @torch.enable_grad()
    def closure():
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = loss_of(net)
        loss.backward(create_graph=name in NEEDS_GRAPH)
        return loss

    for optimizer in averaging:
        optimizer.train()
    seed()
    for _ in range(steps):
        if name in CLOSURE_ONLY or name.endswith("Closure"):
            optimizers[0].step(closure)
            continue
        closure()
        for optimizer in optimizers:
            optimizer.step(*([closure] if name in GRADIENT_THEN_CLOSURE else []))
    for optimizer in averaging:
        optimizer.eval()
    return weights_of(net)


def our_loop(path, steps):
    """Returns the last weights, and whether the loss fell."""
    net = network()
    setup = Setup(model=net, roles=Roles(net, lambda: INPUTS))
    update = build_update(CustomOptimizer(name="custom", _target_=path), net, setup=setup)
    before = loss_of(net).item()
    seed()
    for _ in range(steps):
        update.step(lambda: loss_of(net))
    with evaluating(update.optimizer):
        return weights_of(net), loss_of(net).item() < before


def compared(path, kind, steps):
    """Returns the outcome, and a line that explains it."""
    try:
        ours, has_fallen = our_loop(path, steps)
    except pipeline.UserError as error:
        return "refused", str(error)
    except Exception as error:
        return "fails", f"{type(error).__name__}: {error}"
    try:
        gap = float((ours - plain_loop(kind, steps)).abs().max())
    except Exception as error:
        return "no plain loop", f"{type(error).__name__}: {error}"
    if not gap <= TOLERANCE:
        return "differs", f"by {gap:.3g}"
    return "agrees", "" if has_fallen else "but the loss did not fall"


def checked(path):
    report = check("optimizer=custom", [f"optimizer._target_={path}"])
    failures = "; ".join(f"{failure.name}: {failure.detail}" for failure in report.failures)
    if any(failure.name == "builds and takes a step" for failure in report.failures):
        return "refused", failures
    return ("fails" if failures else "passes"), failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the classes with these names")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    counts = {package.__name__: Counter() for package in PACKAGES}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for package in PACKAGES:
            for name, kind in classes(package).items():
                if arguments.names and name not in arguments.names:
                    continue
                path = f"{package.__name__}.{name}"
                with contextlib.redirect_stdout(io.StringIO()):
                    outcome, detail = (
                        checked(path) if arguments.check else compared(path, kind, arguments.steps)
                    )
                counts[package.__name__][outcome] += 1
                print(f"{path:48} {outcome:14} {detail}", flush=True)
    counts["all"] = sum(counts.values(), Counter())
    for name, count in counts.items():
        if count.total():
            print(f"{name}: {count.total()} classes; {dict(count)}")


if __name__ == "__main__":
    main()
