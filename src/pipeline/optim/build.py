"""What a trainer needs of an optimizer spec: check it, build it, and evaluate under it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from pipeline.console import warn
from pipeline.errors import UserError
from pipeline.optim.closure import adapt_step, is_schedule_free
from pipeline.optim.groups import freeze as freeze
from pipeline.optim.groups import parameter_groups
from pipeline.optim.penalty import Penalty
from pipeline.optim.probe import Traits, Trial, construct, with_decay
from pipeline.optim.refusals import check_state, label, refuse_setup, traits_of
from pipeline.plugin.custom import Custom
from pipeline.plugin.optimizer import OptimizerSpec
from pipeline.plugin.scheduler import SchedulerContext

if TYPE_CHECKING:
    from pipeline.config.settings import Config


def build_optimizer(spec: OptimizerSpec, model: nn.Module) -> Optimizer:
    """An optimizer whose `step(closure)` runs the closure, and applies every configured decay."""
    groups = parameter_groups(spec, model)
    traits = traits_of(spec, groups) or Traits()
    penalty = None
    if not spec.decoupled_decay and (spec.regularization != "l2" or not traits.decays):
        strengths = {
            p: g["weight_decay"] for g in groups if g.get("weight_decay") for p in g["params"]
        }
        penalty = Penalty(spec.regularization, strengths) if strengths else None
        spec, groups = with_decay(spec, groups, 0.0)
    optimizer = construct(spec, groups)
    if penalty or traits.gradient_first:
        adapt_step(
            optimizer,
            gradient_first=traits.gradient_first,
            penalty=penalty,
            reads_loss=traits.reads_loss,
        )
    return optimizer


def check_optimizer(
    config: Config, model: nn.Module, *, accumulates: bool, scales_loss: bool, ranks: int
) -> None:
    """Raises UserError for what would fail or go wrong in training. Changes nothing."""
    spec = config.optimizer
    groups = parameter_groups(spec, model)
    traits = traits_of(spec, groups)
    if traits is None:
        return
    refuse_setup(spec, traits, accumulates, scales_loss, ranks)
    sharded = ranks > 1 and "fsdp" in str(getattr(config.trainer, "strategy", "")).lower()
    if sharded and (traits.replays or spec.marks_hidden_matrices):
        raise UserError(
            f"{label(spec)} works on whole parameters, and FSDP gives each rank flat pieces of "
            "them. Use trainer.strategy=ddp."
        )
    if spec.marks_hidden_matrices and not any(group["use_muon"] for group in groups):
        warn(f"this model has no hidden matrices, so {label(spec)} is only its fallback, AdamW.")
    check_state(spec, groups)
    if isinstance(config.scheduler, Custom):
        config.scheduler.build(SchedulerContext(Trial(spec, groups).optimizer, total_steps=10**6))


@contextmanager
def evaluating(optimizer: Optimizer) -> Iterator[None]:
    """Inside, the model holds the weights to score: a schedule-free optimizer's average."""
    if not is_schedule_free(optimizer) or getattr(optimizer, "_evaluating", False):
        yield
        return
    switching: Any = optimizer
    params = [param for group in optimizer.param_groups for param in group["params"]]
    # `train()` undoes `eval()` only up to rounding, which would change the course of training.
    training_weights = [param.detach().clone() for param in params]
    switching.eval()
    switching._evaluating = True
    try:
        yield
    finally:
        switching._evaluating = False
        switching.train()
        with torch.no_grad():
            for param, weights in zip(params, training_weights, strict=True):
                param.copy_(weights)
