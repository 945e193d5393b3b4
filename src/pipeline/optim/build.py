"""What a trainer needs of an optimizer spec: check it, build it, and evaluate under it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from pipeline.console import say, warn
from pipeline.errors import UserError
from pipeline.optim.closure import adapt_step, is_schedule_free
from pipeline.optim.custom import CustomOptimizer
from pipeline.optim.groups import freeze as freeze
from pipeline.optim.groups import parameter_groups
from pipeline.optim.penalty import Penalty
from pipeline.optim.probe import Traits, Trial, construct, ignores_closure, with_decay
from pipeline.optim.refusals import check_state, label, refuse_setup, traits_of
from pipeline.optim.scheduler_specs import WarmedUp
from pipeline.plugin.custom import Custom
from pipeline.plugin.optimizer import OptimizerSpec
from pipeline.plugin.scheduler import SchedulerContext

if TYPE_CHECKING:
    from pipeline.config.settings import Config


def build_optimizer(spec: OptimizerSpec, model: nn.Module) -> Optimizer:
    """An optimizer whose `step(closure)` runs the closure, and applies every configured decay."""
    spec = spec.model_copy(update=implied_settings(spec, model))
    groups = parameter_groups(spec, model)
    traits = traits_of(spec, groups) or Traits(gradient_first=ignores_closure(spec, groups))
    penalty = None
    if not spec.decoupled_decay and (spec.regularization != "l2" or not traits.decays):
        strengths = {
            p: g["weight_decay"] for g in groups if g.get("weight_decay") for p in g["params"]
        }
        penalty = Penalty(spec.regularization, strengths) if strengths else None
        spec, groups = with_decay(spec, groups, 0.0)
    optimizer = construct(spec, groups)
    if traits.needs_graph:
        optimizer.needs_graph = True  # type: ignore[attr-defined]
        # The reference cycle that it warns of ends at each `zero_grad`.
        warnings.filterwarnings("ignore", r"Using backward\(\) with create_graph=True")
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
    implied = implied_settings(config.optimizer, model)
    spec = config.optimizer.model_copy(update=implied)
    groups = parameter_groups(spec, model)
    traits = traits_of(spec, groups)
    if traits is None:
        return
    refuse_setup(spec, traits, accumulates, scales_loss, ranks)
    if traits.needs_graph and (
        scales_loss
        or ranks > 1
        or getattr(config.trainer, "compile", False)
        or hasattr(model, "training_step")
    ):
        raise UserError(
            f"{label(spec)} differentiates the gradients. That needs a plain nn.Module on one "
            "device, without trainer.compile or 16-mixed."
        )
    sparse = [name for group in groups for name in group.get("sparse", ())]
    if sparse and getattr(config.trainer, "gradient_clip_val", None):
        raise UserError(
            f"trainer.gradient_clip_val cannot clip the sparse gradients of {sparse[0]}. "
            "Leave it out, or build the embedding with sparse=False."
        )
    sharded = ranks > 1 and "fsdp" in str(getattr(config.trainer, "strategy", "")).lower()
    if sharded and (traits.replays or spec.marks_hidden_matrices):
        raise UserError(
            f"{label(spec)} works on whole parameters, and FSDP gives each rank flat pieces of "
            "them. Use trainer.strategy=ddp."
        )
    if spec.marks_hidden_matrices and not any(group["use_muon"] for group in groups):
        warn(f"this model has no hidden matrices, so {label(spec)} is only its fallback, AdamW.")
    check_state(spec, groups, traits)
    if isinstance(config.scheduler, Custom) or (
        isinstance(spec, Custom) and isinstance(config.scheduler, WarmedUp)
    ):
        config.scheduler.build(SchedulerContext(Trial(spec, groups).optimizer, total_steps=10**6))
    if isinstance(spec, CustomOptimizer):
        if "matrices_only" in implied:
            say(f"{label(spec)} takes only matrices, so AdamW trains the other parameters.")
        if slot := cast(CustomOptimizer, config.optimizer).unnamed_wrapped():
            base = implied.get(slot, "AdamW")
            say(f"{label(spec)} wraps {base}. Name another with +optimizer.{slot}=module.Class.")


def implied_settings(spec: OptimizerSpec, model: nn.Module) -> dict[str, Any]:
    """The settings that a class asks for, in the error that it raises without."""
    if isinstance(spec, CustomOptimizer) and not spec.marks_hidden_matrices:
        try:
            Trial(spec, parameter_groups(spec, model)).run()
        except Exception as error:  # Any other is reported by `traits_of`.
            if "use_muon" in str(error):
                return {"use_muon": True}
            if isinstance(error, ValueError) and "only supports 2D" in str(error):
                return {"matrices_only": True}
            # A wrapper that shares AdamW's state hides from it that a parameter is new.
            if isinstance(error, KeyError) and (slot := spec.unnamed_wrapped()):
                return {slot: "torch.optim.SGD"}
    return {}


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
