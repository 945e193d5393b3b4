"""Says before training, and in plain words, what an optimizer cannot do."""

from __future__ import annotations

import inspect
import pickle
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from pipeline.components.optim import classes
from pipeline.components.optim.fused import Groups
from pipeline.components.optim.groups import Part, divide, with_marks
from pipeline.components.optim.probe import (
    Probe,
    implied_settings,
    names_decay,
    observe,
    with_decay,
)
from pipeline.components.optim.roles import Setup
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
    setup: Setup,
    *,
    accumulates: bool = False,
    scales_loss: bool = False,
    ranks: int = 1,
    own_backward: bool = False,
) -> None:
    """Raises UserError for what would fail or go wrong in training. Changes nothing."""
    parts = parts_of(config.optimizer, setup, explains=True)
    found = [needs_of(spec, groups, setup.is_legacy) for spec, groups in parts]
    shared_needs(parts, [needs or OptimizerNeeds() for needs in found])
    if config.trainer.is_sharded() and len(parts) > 1:
        raise UserError(
            "optimizer.groups: FSDP cannot save the state of several optimizers. "
            "Use trainer.strategy=ddp."
        )
    for (spec, groups), needs in zip(parts, found, strict=True):
        if spec.has_after_update and ranks > 1:
            raise UserError(
                f"{label(spec)} has an `after_update`, which would see other rows on each of the "
                f"{ranks} ranks. Set trainer.devices=1 and trainer.num_nodes=1."
            )
        if needs is None:
            continue
        if needs.repeats_closure or needs.reads_loss:
            _check_closure(spec, needs, accumulates, scales_loss, ranks)
        is_plain = not (scales_loss or ranks > 1 or config.trainer.is_compiled() or own_backward)
        if needs.gradient_graph and not is_plain:
            raise UserError(
                f"{label(spec)} differentiates the gradients. That needs a plain nn.Module on one "
                "device, without trainer.compile or 16-mixed."
            )
        _check_part(config, spec, groups, needs)


def parts_of(spec: OptimizerSpec, setup: Setup, explains: bool = False) -> list[Part]:
    """Returns each optimizer with the settings that it implies, and with its final groups."""
    parts = []
    for given, groups in divide(spec, setup):
        if isinstance(given, CustomOptimizer) and not setup.is_legacy:
            classes.refuse_near_misses(given.node)
            classes.refuse_extra_calls(given.node)
        implied = implied_settings(given, groups, setup.is_legacy)
        if explains and isinstance(given, CustomOptimizer):
            _explain(given, implied)
        own = given.model_copy(update=implied)
        parts.append(Part(own, with_marks(own, groups, setup)))
    return parts


def _explain(spec: CustomOptimizer, implied: dict[str, object]) -> None:
    if "matrices_only" in implied:
        say(f"{label(spec)} takes only matrices, so AdamW trains the other parameters.")
    slot = spec.unnamed_wrapped()
    if slot:
        base = implied.get(slot, "AdamW")
        say(f"{label(spec)} wraps {base}. Name another with +optimizer.{slot}=module.Class.")


def shared_needs(parts: Sequence[Part], needs: Sequence[OptimizerNeeds]) -> OptimizerNeeds:
    """Returns the needs of the parts together, which all step on one gradient."""
    if len(parts) == 1:
        return needs[0]
    for part, own in zip(parts, needs, strict=True):
        if own.repeats_closure or own.reads_loss:
            raise UserError(
                f"optimizer.groups: {label(part.spec)} evaluates the loss itself within each "
                "update, so it cannot share a model with another optimizer."
            )
    return OptimizerNeeds(gradient_graph=any(own.gradient_graph for own in needs))


def _check_part(config: Config, spec: OptimizerSpec, groups: Groups, needs: OptimizerNeeds) -> None:
    trainer = config.trainer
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
    if spec.uses_model or (isinstance(spec, CustomOptimizer) and spec.typed_needs):
        return
    if spec.needs is None:
        _check_state(spec, groups, needs)
    if isinstance(config.scheduler, Custom) or (
        isinstance(spec, Custom) and isinstance(config.scheduler, WarmedUp)
    ):
        config.scheduler.build(SchedulerContext(Probe(spec, groups).optimizer, total_steps=10**6))
    elif any(group.has_own_keys for group in config.optimizer.groups):
        Probe(spec, groups)  # Building it checks the groups' keys.


def label(spec: OptimizerSpec) -> str:
    return f"optimizer={spec.name}" + (f" ({spec.import_path})" if isinstance(spec, Custom) else "")


def needs_of(spec: OptimizerSpec, groups: Groups, is_legacy: bool = False) -> OptimizerNeeds | None:
    """Returns the optimizer's declared needs, or else the observed ones.

    It returns None if the user's own code fails, so that training shows the traceback.
    """
    typed = spec.typed_needs if isinstance(spec, CustomOptimizer) else {}
    if spec.uses_model:
        return spec.needs or replace(_needs_by_signature(spec), **typed)
    if not typed:
        return _observed(spec, groups, is_legacy)
    found = None
    with suppress(UserError):  # A declaration is the way in for a class that stand-ins upset.
        found = _observed(spec, groups, is_legacy)
    return replace(found or _needs_by_signature(spec), **typed)


def _needs_by_signature(spec: OptimizerSpec) -> OptimizerNeeds:
    """Returns the needs of a plain loop, unless the class's `step` demands a closure."""
    if not isinstance(spec, CustomOptimizer):
        return OptimizerNeeds(gradient_first=True)
    step = getattr(spec.targets[0], "step", None)
    closure = inspect.signature(step).parameters.get("closure") if step else None
    is_demanded = closure is not None and closure.default is closure.empty
    return OptimizerNeeds(
        gradient_first=not is_demanded,
        repeats_closure=is_demanded,
        applies_decay=any(map(names_decay, spec.targets)),
    )


def _observed(spec: OptimizerSpec, groups: Groups, is_legacy: bool) -> OptimizerNeeds | None:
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
        needs = observe(spec, groups, is_legacy)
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
    outside = [(name, file) for name, file in origins if name not in ("pipeline", "contextlib")]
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
