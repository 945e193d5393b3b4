"""Says before training, and in plain words, what an optimizer cannot do."""

import pickle
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pipeline.components.optim import classes
from pipeline.components.optim.fused import Groups
from pipeline.components.optim.groups import Part, divide, with_marks
from pipeline.components.optim.probe import (
    Probe,
    first_probe,
    implied_settings,
    observe,
    with_decay,
)
from pipeline.components.optim.roles import Setup
from pipeline.components.optim.scheduler_specs import WarmedUp
from pipeline.components.optim.specs import CustomOptimizer
from pipeline.core.console import say, warn
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.optimizer import OptimizerNeeds, OptimizerSpec, SchedulerContext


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
    for own, groups in divide(spec, setup):
        if isinstance(own, CustomOptimizer):
            own = _completed(own, groups, setup.is_legacy, explains)
        parts.append(Part(own, with_marks(own, groups, setup)))
    return parts


def _completed(
    spec: CustomOptimizer, groups: Groups, is_legacy: bool, explains: bool
) -> OptimizerSpec:
    if not is_legacy:
        classes.refuse_near_misses(spec.node)
        classes.refuse_extra_calls(spec.node)
    implied, slot = implied_settings(spec, groups, is_legacy), spec.unnamed_wrapped()
    if explains and "matrices_only" in implied:
        say(f"{label(spec)} takes only matrices, so AdamW trains the other parameters.")
    if explains and slot:
        base = implied.get(slot, "AdamW")
        say(f"{label(spec)} wraps {base}. Name another with +optimizer.{slot}=module.Class.")
    return spec.model_copy(update=implied)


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
    sparse = _sparse(groups)
    if sparse and trainer.gradient_clipping():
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
    if spec.uses_model or typed_needs(spec):
        return
    if spec.needs is None:
        _check_state(Probe(spec, groups, gradient_graph=needs.gradient_graph))
    may_clash = isinstance(config.scheduler, Custom) or (
        isinstance(spec, Custom) and isinstance(config.scheduler, WarmedUp)
    )
    if may_clash or any(group.has_own_keys for group in config.optimizer.groups):
        built = Probe(spec, groups, steps=0)  # Building it checks the groups' keys.
        if may_clash and not built.error:
            config.scheduler.build(SchedulerContext(built.optimizer, total_steps=10**6))


def label(spec: OptimizerSpec) -> str:
    return f"optimizer={spec.name}" + (f" ({spec.import_path})" if isinstance(spec, Custom) else "")


def typed_needs(spec: OptimizerSpec) -> dict[str, bool]:
    return spec.typed_needs if isinstance(spec, CustomOptimizer) else {}


def needs_of(spec: OptimizerSpec, groups: Groups, is_legacy: bool = False) -> OptimizerNeeds | None:
    """Returns the optimizer's declared needs, or else the observed ones.

    It returns None if the user's own code fails, so that training shows the traceback.
    """
    if spec.uses_model:
        return spec.needs or needs_by_signature(spec)
    if not typed_needs(spec):
        return _observed(spec, groups, is_legacy)
    found = None
    with suppress(UserError):  # A class that fails on stand-ins can train if it declares its needs.
        found = _observed(spec, groups, is_legacy)
    return replace(found, **typed_needs(spec)) if found else needs_by_signature(spec)


def needs_by_signature(spec: OptimizerSpec) -> OptimizerNeeds:
    """Returns the needs of a plain loop, unless the class's `step` demands a closure."""
    if not isinstance(spec, CustomOptimizer):
        return OptimizerNeeds(gradient_first=True)
    is_demanded = classes.demands_closure(spec.targets[0])
    needs = OptimizerNeeds(
        gradient_first=not is_demanded,
        repeats_closure=is_demanded,
        applies_decay=any(map(classes.names_decay, spec.targets)),
    )
    return replace(needs, **spec.typed_needs)


def _observed(spec: OptimizerSpec, groups: Groups, is_legacy: bool) -> OptimizerNeeds | None:
    sparse = _sparse(groups)
    if spec.needs and not sparse:
        return spec.needs
    decayed = _sparse([group for group in groups if group.get("weight_decay")])
    if decayed:
        needs_of(*with_decay(spec, groups, 0.0))  # Raises if it takes no sparse gradients at all.
        raise UserError(
            f"optimizer.weight_decay cannot apply to the sparse gradients of {decayed[0]}. Add "
            f"'optimizer.groups=[{{pattern: {decayed[0]}, weight_decay: 0}}]'."
        )
    probe = first_probe(spec, groups)
    if probe.error:
        _refuse_failure(spec, groups, probe.error)
        return None
    if hasattr(probe.optimizer, "backward") and probe.ends_as(replace(probe, steps=0)):
        raise UserError(
            f"{type(probe.optimizer).__name__} moves no weight unless it runs the backward pass "
            "itself. Choose another class, or call it from your own LightningModule."
        )
    needs = observe(probe, is_legacy)
    if spec.decoupled_decay and not needs.applies_decay:
        raise UserError(
            f"{label(spec)} declares decoupled_decay but ignores weight_decay. "
            "Read it from each parameter group, or set optimizer.weight_decay=0."
        )
    return spec.needs or needs


def _refuse_failure(spec: OptimizerSpec, groups: Groups, error: Exception) -> None:
    """Explains a probe's error, unless it is a fault in the user's own code."""
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
    sparse = _sparse(groups)
    if sparse and needs_of(spec, [group | {"sparse": []} for group in groups]):
        raise UserError(
            f"{label(spec)} cannot take the sparse gradients of {', '.join(sparse)} ({cause}). "
            "Use optimizer=adagrad or optimizer=sgd, or build the embedding with sparse=False."
        ) from error
    if not _is_refusal(error, spec):
        return
    problem = f"{label(spec)} cannot train this model with these settings. {cause}."
    if not Probe(spec, [group | {"sparse": group["param_names"]} for group in groups]).error:
        fix = "Every trained layer must be an embedding with sparse=True."
        raise SparseOnly(f"{problem} {fix}") from error
    slot = spec.unnamed_wrapped() if isinstance(spec, CustomOptimizer) else None
    fix = "Change its arguments, or choose another optimizer."
    if isinstance(error, ImportError):
        fix = "Install what it names."
    elif slot:
        fix = f"It was given AdamW to wrap. Try +optimizer.{slot}=torch.optim.SGD."
    raise UserError(f"{problem} {fix}") from error


def _sparse(groups: Groups) -> list[str]:
    return [name for group in groups for name in group.get("sparse", ())]


def _is_refusal(error: Exception, spec: OptimizerSpec) -> bool:
    """Returns whether an argument was rejected, or the error arose in installed libraries alone."""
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


def _check_state(probe: Probe) -> None:
    """Refuses state that no checkpoint can hold, and warns of state that does not come back."""
    name = label(probe.spec)
    try:
        probe.saved_state()
    except Exception as error:  # This runs the class's `state_dict`, and pickles its objects.
        raise UserError(
            f"{name} has state that a checkpoint cannot hold ({error}). "
            "Its state_dict must be tensors, numbers, text, and lists or dicts of them."
        ) from error
    resumed = replace(probe, resumes=True)
    if isinstance(resumed.error, pickle.UnpicklingError):
        return  # The first checkpoint warns of this, and names the objects.
    if resumed.error:
        warn(f"this run cannot be resumed: {name} fails on its own saved state ({resumed.error}).")
    elif not resumed.ends_as(probe):
        warn(f"a resume will not be exact: {name} does not save all of its state.")
