"""Runs the solver under the supervisor, which does the monitors, evaluations and checkpoints."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import numpy as np
import torch

from pipeline import FitContext, StepReport

from .rows import model_state, read_rows
from .solver import Solver

if TYPE_CHECKING:
    from . import SDCA


def fit(spec: SDCA, context: FitContext) -> None:
    config, data, supervisor = context.config, context.data, context.supervisor
    rows = read_rows(data)
    count, weight = len(rows.weights), float(rows.weights.sum())
    classes = data.schema.outputs if data.schema.task == "classification" else None
    loss = spec.loss or ("logistic" if classes else "squared")
    solver = Solver(rows, classes, loss, spec.l2 or 1 / count, spec.l1)
    if supervisor.resumed:
        solver.restore({name: value.numpy() for name, value in supervisor.resumed.items()})
    context.model.load_state_dict(model_state(solver.weights, data))
    by_examples = -(-(spec.max_examples or 0) // count)
    supervisor.start(
        total_steps=min(filter(None, (spec.max_steps, spec.max_epochs, by_examples)), default=None),
        state=lambda: {name: torch.from_numpy(value) for name, value in solver.state().items()},
    )

    stopping = False
    while not stopping:
        epoch = supervisor.epoch
        random = np.random.default_rng([config.seed, epoch])
        solver.ascend(random.permutation(count) if config.data.shuffle else np.arange(count))
        context.model.load_state_dict(model_state(solver.weights, data))
        if solver.gap <= spec.tolerance:
            supervisor.stop(f"the relative duality gap fell to {solver.gap:.2g}")
        report = StepReport(epoch + 1, epoch, 1, solver.objective, None, count, weight, True)
        stopping = supervisor.step(report, save=False)
        supervisor.log({f"sdca/{n}": getattr(solver, n) for n in ("objective", "dual", "gap")})
        supervisor.save_if_due()
    supervisor.finish()
    limits = (spec.max_steps, spec.epoch_limit, by_examples)
    if solver.gap > spec.tolerance and supervisor.steps in limits:
        print(
            f"warning: sdca stopped short of the optimum, with a relative duality gap of "
            f"{solver.gap:.2g} against trainer.tolerance={spec.tolerance:g}. Allow more passes "
            "with trainer.max_epochs, or raise trainer.l2, which needs fewer.",
            file=sys.stderr,
        )
