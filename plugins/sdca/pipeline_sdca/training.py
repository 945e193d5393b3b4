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
    state = {"duals": torch.from_numpy(solver.duals), "sums": torch.from_numpy(solver.sums)}
    for name, saved in (supervisor.resumed or {}).items():
        state[name].copy_(saved)
    context.model.load_state_dict(model_state(solver.weights, data))
    limits = filter(None, (spec.max_steps, spec.epoch_limit))
    supervisor.start(total_steps=min(limits), state=lambda: state)

    while True:
        epoch = supervisor.epoch
        random = np.random.default_rng([config.seed, epoch])
        solver.ascend(random.permutation(count) if config.data.shuffle else np.arange(count))
        context.model.load_state_dict(model_state(solver.weights, data))
        objective, dual = solver.bounds()
        gap = (objective - dual) / objective if objective else 0.0
        if gap <= spec.tolerance:
            supervisor.converged(f"the relative duality gap fell to {gap:.2g}")
        report = StepReport(epoch + 1, epoch, 1, objective, None, count, weight, ends_epoch=True)
        stopping = supervisor.step(report, settle=False)
        supervisor.log({"sdca/objective": objective, "sdca/dual": dual, "sdca/gap": gap})
        supervisor.settle()
        if stopping:
            break
    if gap > spec.tolerance:
        print(
            f"warning: sdca stopped short of the optimum, with a relative duality gap of {gap:.2g} "
            f"against trainer.tolerance={spec.tolerance:g}. Allow more passes with "
            "trainer.max_epochs, or raise trainer.l2, which needs fewer.",
            file=sys.stderr,
        )
