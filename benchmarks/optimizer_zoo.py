"""Runs every optimizer class of three packages through `optimizer=custom`, and counts.

    python benchmarks/optimizer_zoo.py [--check] [NAME ...]

Each class gets its own defaults and one real run on digits. It "trains" if the run finishes and
its best validation loss is below that of the untrained network. With --check it gets
`pipeline check` instead, and each failure is printed.
"""

import argparse
import contextlib
import inspect
import io
import os
import tempfile
from collections import Counter

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

import pytorch_optimizer
import schedulefree
import torch

import pipeline
from pipeline.testing import check

PACKAGES = (torch.optim, pytorch_optimizer, schedulefree)
RUN = ["model.hidden=[16,16]", "data.batch_size=256", "monitor=[]", "exporter=[]", "~eval.test"]


def classes(package):
    """The public classes with a `step` and a `zero_grad`, which leaves out schedulers."""
    return [
        f"{package.__name__}.{name}"
        for name, value in sorted(vars(package).items())
        if inspect.isclass(value)
        and value is not torch.optim.Optimizer
        and all(hasattr(value, method) for method in ("step", "zero_grad"))
    ]


def attempt(overrides, untrained):
    """The outcome, and what the user was told."""
    warnings = io.StringIO()
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(warnings):
            loss = pipeline.train(overrides).objective
    except pipeline.UserError as error:
        return "refused", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    outcome = "trains" if loss < untrained else "no progress"
    return outcome, f"loss {loss:.4f} {' '.join(warnings.getvalue().split())}"


def checked(overrides):
    report = check(overrides[0], overrides[1:])
    failures = "; ".join(f"{failure.name}: {failure.detail}" for failure in report.failures)
    if any(failure.name == "builds and takes a step" for failure in report.failures):
        return "refused", failures
    return ("fails" if failures else "passes"), failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the classes with these names")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    run = [*RUN, f"trainer.max_steps={arguments.steps}"]
    counts = {package.__name__: Counter() for package in PACKAGES}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run.append(f"tracking.uri=sqlite:///{folder}/mlflow.db")
        with contextlib.redirect_stdout(io.StringIO()):
            untrained = pipeline.train([*run, "optimizer.lr=0"]).objective
        print(f"untrained: loss {untrained:.4f}")
        for package in PACKAGES:
            for path in classes(package):
                if arguments.names and path.rpartition(".")[2] not in arguments.names:
                    continue
                chosen = ["optimizer=custom", f"optimizer._target_={path}"]
                outcome, detail = (
                    checked(chosen) if arguments.check else attempt(run + chosen, untrained)
                )
                counts[package.__name__][outcome] += 1
                print(f"{path:48} {outcome:12} {detail}", flush=True)
    counts["all"] = sum(counts.values(), Counter())
    for name, count in counts.items():
        if total := count.total():
            print(f"{name}: {total} classes; {dict(count)}")


if __name__ == "__main__":
    main()
