"""Builds the update step from an optimizer spec, and evaluates a model under it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pipeline.components.optim.groups import freeze as freeze
from pipeline.components.optim.groups import parameter_groups
from pipeline.components.optim.probe import (
    construct,
    ignores_closure,
    implied_settings,
    is_schedule_free,
    with_decay,
)
from pipeline.components.optim.refusals import check_optimizer as check_optimizer
from pipeline.components.optim.refusals import needs_of
from pipeline.components.optim.update import Clip, Penalty, Update
from pipeline.core.plugin.optimizer import OptimizerNeeds, OptimizerSpec

_in_eval_mode: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def build_update(
    spec: OptimizerSpec, model: nn.Module, clip: Clip | None = None
) -> Update[Optimizer]:
    """Builds the optimizer and its step. The step adds any decay that the optimizer does not."""
    spec = spec.model_copy(update=implied_settings(spec, model))
    groups = parameter_groups(spec, model)
    needs = needs_of(spec, groups) or OptimizerNeeds(gradient_first=ignores_closure(spec, groups))
    penalty = None
    if not spec.decoupled_decay and (spec.regularization != "l2" or not needs.applies_decay):
        strengths = {
            p: g["weight_decay"] for g in groups if g.get("weight_decay") for p in g["params"]
        }
        penalty = Penalty(spec.regularization, strengths) if strengths else None
        spec, groups = with_decay(spec, groups, 0.0)
    return Update(construct(spec, groups), needs, penalty, clip)


@contextmanager
def evaluating(optimizer: Optimizer) -> Iterator[None]:
    """Puts a schedule-free optimizer's averaged weights into the model for the duration."""
    if not is_schedule_free(optimizer) or optimizer in _in_eval_mode:
        yield
        return
    switching: Any = optimizer
    params = [param for group in optimizer.param_groups for param in group["params"]]
    # `train()` undoes `eval()` only up to rounding, which would change the course of training.
    training_weights = [param.detach().clone() for param in params]
    switching.eval()
    _in_eval_mode.add(optimizer)
    try:
        yield
    finally:
        _in_eval_mode.discard(optimizer)
        switching.train()
        with torch.no_grad():
            for param, weights in zip(params, training_weights, strict=True):
                param.copy_(weights)
