"""Builds the update step from an optimizer spec, and evaluates a model under it."""

import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pipeline.components.optim.classes import demands_closure
from pipeline.components.optim.combined import Combined, is_schedule_free
from pipeline.components.optim.groups import freeze as freeze
from pipeline.components.optim.probe import construct, with_decay
from pipeline.components.optim.refusals import check_optimizer as check_optimizer
from pipeline.components.optim.refusals import (
    needs_by_signature,
    needs_of,
    parts_of,
    shared_needs,
    typed_needs,
)
from pipeline.components.optim.roles import Setup
from pipeline.components.optim.specs import CustomOptimizer
from pipeline.components.optim.update import Clip, Penalty, Update, running_statistics
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Batch, NamedTensors
from pipeline.core.plugin.optimizer import OptimizerSpec

_in_eval_mode: weakref.WeakSet[Optimizer] = weakref.WeakSet()
Built = tuple[OptimizerSpec, Optimizer]


def build_update(
    spec: OptimizerSpec, model: nn.Module, clip: Clip | None = None, setup: Setup | None = None
) -> Update:
    """Builds the optimizer and its step. The step adds any decay that the optimizer does not."""
    setup = setup or Setup.without_data(model, spec.head)
    parts = parts_of(spec, setup)
    built: list[Built] = []
    all_needs = []
    penalties: dict[str, dict[Tensor, float]] = {}
    for own, groups in parts:
        found = needs_of(own, groups, setup.is_legacy)
        needs = found or needs_by_signature(own)
        if not own.decoupled_decay and (own.regularization != "l2" or not needs.applies_decay):
            for group in groups:
                if group.get("weight_decay"):
                    strengths = dict.fromkeys(group["params"], group["weight_decay"])
                    penalties.setdefault(own.regularization, {}).update(strengths)
            own, groups = with_decay(own, groups, 0.0)
        built.append((own, construct(own, groups, setup)))
        all_needs.append(needs)
    if len(penalties) > 1:
        raise UserError("optimizer.groups: all groups must have the same regularization.")
    penalty = Penalty(*penalties.popitem()) if penalties else None

    optimizer = built[0][1]
    if len(built) > 1:
        every_group = [group for part in parts for group in part.groups]
        optimizer = Combined([each for _, each in built], every_group)
    for group in optimizer.param_groups:
        for param in group["params"][:1]:
            if penalty and param in penalty.strengths:  # The run's record of its groups shows this.
                group[f"{penalty.kind}_penalty"] = penalty.strengths[param]
    update = Update(optimizer, shared_needs(parts, all_needs), penalty, clip)
    if isinstance(spec, CustomOptimizer) or any(group.optimizer for group in spec.groups):
        _mark_kinds_of_decay(built)
    if len(built) == 1 and own.needs is None:
        update.checks_calls = not setup.is_legacy
        is_probed = found is not None and not own.uses_model
        if is_probed and not needs.reads_loss:
            update.withholds_loss = "reads_loss" not in typed_needs(own)
        # An optimizer that was not probed is stepped as in a plain loop, where that is possible.
        is_plain = needs.gradient_first and not (needs.repeats_closure or needs.reads_loss)
        if is_plain and not is_probed and not demands_closure(optimizer):
            update.takes_closure = False
    if any(own.has_after_update for own, _ in built):
        update.hook = functools.partial(_call_hooks, built, setup)
    return update


def _mark_kinds_of_decay(built: Sequence[Built]) -> None:
    """Tells modifiers each group's kind of decay, where the run's spec alone does not."""
    for spec, optimizer in built:
        decoupled = spec.stated_decoupled_decay
        if isinstance(spec, CustomOptimizer):
            target = spec.targets[0]
            # Of torch's classes only these two decouple it. Adam's groups say which they do.
            is_torchs = target.__module__.startswith("torch.optim")
            decoupled = target.__name__ in ("Muon", "Adafactor") if is_torchs else None
            decoupled = spec.typed_needs.get("decoupled_decay", decoupled)
        for group in optimizer.param_groups:
            group["is_decay_decoupled"] = decoupled


def _call_hooks(built: Sequence[Built], setup: Setup, batch: Batch, step: int) -> None:
    params = list(setup.model.parameters())
    device = params[0].device
    if isinstance(batch.inputs, Tensor | NamedTensors) and isinstance(batch.targets, Tensor):
        weights = None if batch.weights is None else batch.weights.to(device)
        batch = batch._replace(
            inputs=batch.inputs.to(device), targets=batch.targets.to(device), weights=weights
        )
    context = dataclasses.replace(setup, step=step, batch=batch)
    gradients = [param.grad for param in params]
    with torch.enable_grad(), running_statistics(setup.model, batch.rows == 1):
        for spec, optimizer in built:
            spec.after_update(optimizer, context)
    # Monitors expect the gradients of the update, and not those of a pass that the hook made.
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient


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
