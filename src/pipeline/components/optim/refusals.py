"""Says before training, and in plain words, what an optimizer cannot do."""

from __future__ import annotations

import pickle
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from pipeline.components.optim.fused import Groups
from pipeline.components.optim.groups import parameter_groups
from pipeline.components.optim.probe import Probe, implied_settings, observe, with_decay
from pipeline.components.optim.scheduler_specs import WarmedUp
from pipeline.components.optim.specs import CustomOptimizer
from pipeline.core.console import say, warn
from pipeline.core.errors import UserError
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.optimizer import OptimizerNeeds, OptimizerSpec, SchedulerContext

if TYPE_CHECKING:
    from pipeline.core.plugin.config import Config


class SparseOnly(UserError):
    """The optimizer takes only sparse gradients."""


def check_optimizer(
    config: Config,
    model: nn.Module,
    *,
    accumulates: bool = False,
    scales_loss: bool = False,
    ranks: int = 1,
    own_backward: bool = False,
) -> None:
    """Raises UserError for what would fail or go wrong in training. Changes nothing."""
    implied = implied_settings(config.optimizer, model)
    spec = config.optimizer.model_copy(update=implied)
    groups = parameter_groups(spec, model)
    needs = needs_of(spec, groups)
    if needs is None:
        return
    trainer = config.trainer
    if needs.repeats_closure or needs.reads_loss:
        _check_closure(spec, needs, accumulates, scales_loss, ranks)
    if needs.gradient_graph and (scales_loss or ranks > 1 or trainer.is_compiled() or own_backward):
        raise UserError(
            f"{label(spec)} differentiates the gradients. That needs a plain nn.Module on one "
            "device, without trainer.compile or 16-mixed."
        )
    if trainer.gradient_clipping() and (sparse := _sparse(groups)):
        raise UserError(
            f"trainer.gradient_clip_val cannot clip the sparse gradients of {sparse[0]}. "
            "Leave it out, or build the embedding with sparse=False."
        )
    if trainer.is_sharded() and (needs.repeats_closure or spec.marks_hidden_matrices):
        raise UserError(
            f"{label(spec)} works on whole parameters, and FSDP gives each rank flat pieces of "
            "them. Use trainer.strategy=ddp."
        )
    if spec.marks_hidden_matrices and not any(group["use_muon"] for group in groups):
        warn(f"this model has no hidden matrices, so {label(spec)} is only its fallback, AdamW.")
    if spec.needs is None:
        _check_state(spec, groups, needs)
    if isinstance(config.scheduler, Custom) or (
        isinstance(spec, Custom) and isinstance(config.scheduler, WarmedUp)
    ):
        config.scheduler.build(SchedulerContext(Probe(spec, groups).optimizer, total_steps=10**6))
    if isinstance(config.optimizer, CustomOptimizer):
        if "matrices_only" in implied:
            say(f"{label(spec)} takes only matrices, so AdamW trains the other parameters.")
        if slot := config.optimizer.unnamed_wrapped():
            base = implied.get(slot, "AdamW")
            say(f"{label(spec)} wraps {base}. Name another with +optimizer.{slot}=module.Class.")


def label(spec: OptimizerSpec) -> str:
    return f"optimizer={spec.name}" + (f" ({spec.import_path})" if isinstance(spec, Custom) else "")


def needs_of(spec: OptimizerSpec, groups: Groups) -> OptimizerNeeds | None:
    """Returns the optimizer's declared needs, or else the observed ones.

    It returns None if the user's own code fails, so that training shows the traceback.
    """
    sparse = _sparse(groups)
    if spec.needs and not sparse:
        return spec.needs
    if decayed := [g["sparse"][0] for g in groups if g.get("sparse") and g.get("weight_decay")]:
        needs_of(*with_decay(spec, groups, 0.0))  # Raises if it takes no sparse gradients at all.
        raise UserError(
            f"optimizer.weight_decay cannot apply to the sparse gradients of {decayed[0]}. Add "
            f"'optimizer.groups=[{{pattern: {decayed[0]}, weight_decay: 0}}]'."
        )
    try:
        needs = observe(spec, groups)
    except UserError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
        if sparse and needs_of(spec, [group | {"sparse": []} for group in groups]):
            raise UserError(
                f"{label(spec)} cannot take the sparse gradients of {', '.join(sparse)} ({cause}). "
                "Use optimizer=adagrad or optimizer=sgd, or build the embedding with sparse=False."
            ) from error
        if not _is_refusal(error, spec):
            return None
        problem = f"{label(spec)} cannot train this model with these settings. {cause}."
        if _takes_sparse(spec, groups):
            fix = "Every trained layer must be an embedding with sparse=True."
            raise SparseOnly(f"{problem} {fix}") from error
        raise UserError(f"{problem} {_fix(spec, error)}") from error
    if spec.decoupled_decay and not needs.applies_decay:
        raise UserError(
            f"{label(spec)} declares decoupled_decay but ignores weight_decay. "
            "Read it from each parameter group, or set optimizer.weight_decay=0."
        )
    return spec.needs or needs


def _sparse(groups: Groups) -> list[str]:
    return [name for group in groups for name in group.get("sparse", ())]


def _takes_sparse(spec: OptimizerSpec, groups: Groups) -> bool:
    with suppress(Exception):
        Probe(spec, [group | {"sparse": group["param_names"]} for group in groups]).run()
        return True
    return False


def _is_refusal(error: Exception, spec: OptimizerSpec) -> bool:
    """Whether an argument was rejected, or the error arose wholly inside installed libraries."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, ValueError) and frames[-1].f_code.co_name == "__init__":
        return True
    origins = [
        (frame.f_globals.get("__name__", "").partition(".")[0], Path(frame.f_code.co_filename))
        for frame in frames
    ]
    outside = [(package, file) for package, file in origins if package != "pipeline"]
    author = type(spec).__module__.partition(".")[0]
    return bool(outside) and all(
        package != author and {"site-packages", "dist-packages"} & set(file.parts)
        for package, file in outside
    )


def _fix(spec: OptimizerSpec, error: Exception) -> str:
    if isinstance(error, ImportError):
        return "Install what it names."
    if isinstance(spec, CustomOptimizer) and (slot := spec.unnamed_wrapped()):
        return f"It was given AdamW to wrap. Try +optimizer.{slot}=torch.optim.SGD."
    return "Change its arguments, or choose another optimizer."


def _check_closure(
    spec: OptimizerSpec, needs: OptimizerNeeds, accumulates: bool, scales_loss: bool, ranks: int
) -> None:
    cause = f"{label(spec)} evaluates the loss itself within each update"
    if accumulates:
        raise UserError(
            f"{cause}, and would see only the last of the accumulated batches. "
            "Set trainer.accumulate_grad_batches=1, and raise data.batch_size instead."
        )
    if scales_loss:
        raise UserError(
            f"{cause}, which the loss scaling of 16-mixed does not allow. "
            "Use trainer.precision=bf16-mixed or trainer.precision=32."
        )
    if ranks > 1 and needs.reads_loss:
        raise UserError(
            f"{cause} and uses its value, so {ranks} ranks with different rows would take "
            "different steps. Set trainer.devices=1 and trainer.num_nodes=1."
        )


def _check_state(spec: OptimizerSpec, groups: Groups, needs: OptimizerNeeds) -> None:
    """Refuses state that no checkpoint can hold, and warns of state that does not come back."""
    plain = Probe(spec, groups, needs.gradient_graph).run()
    try:
        saved = plain.saved_state()
    except Exception as error:
        raise UserError(
            f"{label(spec)} has state that a checkpoint cannot hold ({error}). "
            "Its state_dict must be tensors, numbers, text, and lists or dicts of them."
        ) from error
    try:
        torch.load(saved, weights_only=True)
        exact = Probe(spec, groups, needs.gradient_graph).run(resume=True).ends_as(plain)
    except pickle.UnpicklingError:
        pass  # The first checkpoint warns of this, and names the objects.
    except Exception as error:
        warn(f"this run cannot be resumed: {label(spec)} fails on its own saved state ({error}).")
    else:
        if not exact:
            warn(f"a resume will not be exact: {label(spec)} does not save all of its state.")
