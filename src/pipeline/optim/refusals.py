"""Says before training, and in plain words, what an optimizer cannot do."""

import pickle
import traceback
from pathlib import Path

import torch

from pipeline.console import warn
from pipeline.errors import UserError
from pipeline.optim.custom import CustomOptimizer
from pipeline.optim.probe import Groups, Traits, Trial, observe, with_decay
from pipeline.optim.specs import SGD, Adagrad, Adam, AdamW
from pipeline.plugin.custom import Custom
from pipeline.plugin.optimizer import OptimizerSpec

# A test holds that these need no trials, which would cost each run of a sweep some time.
PLAIN = (SGD, Adam, AdamW, Adagrad)


def label(spec: OptimizerSpec) -> str:
    return f"optimizer={spec.name}" + (f" ({spec.import_path})" if isinstance(spec, Custom) else "")


def traits_of(spec: OptimizerSpec, groups: Groups) -> Traits | None:
    """None after a fault in the user's own code, which training then meets with its traceback."""
    sparse = [name for group in groups for name in group.get("sparse", ())]
    if type(spec) in PLAIN and not sparse:
        return Traits()
    if decayed := [g["sparse"][0] for g in groups if g.get("sparse") and g.get("weight_decay")]:
        traits_of(*with_decay(spec, groups, 0.0))  # Sparse gradients may be beyond it altogether.
        raise UserError(
            f"optimizer.weight_decay cannot apply to the sparse gradients of {decayed[0]}. Add "
            f"'optimizer.groups=[{{pattern: {decayed[0]}, weight_decay: 0}}]'."
        )
    try:
        traits = observe(spec, groups)
    except UserError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
        if sparse and traits_of(spec, [group | {"sparse": []} for group in groups]):
            raise UserError(
                f"{label(spec)} cannot take the sparse gradients of {', '.join(sparse)} ({cause}). "
                "Use optimizer=adagrad or optimizer=sgd, or build the embedding with sparse=False."
            ) from error
        if not _is_refusal(error, spec):
            return None
        raise UserError(
            f"{label(spec)} cannot train this model with these settings. {cause}. "
            + _fix(spec, cause)
        ) from error
    if spec.decoupled_decay and not traits.decays:
        raise UserError(
            f"{label(spec)} declares decoupled_decay but ignores weight_decay. "
            "Read it from each parameter group, or set optimizer.weight_decay=0."
        )
    return traits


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


def _fix(spec: OptimizerSpec, cause: str) -> str:
    if "dense gradients" in cause:
        return "Every trained layer must be an embedding with sparse=True."
    if "process group" in cause:
        return "Choose a class that also runs in one process."
    if cause.startswith(("ImportError", "ModuleNotFoundError")):
        return "Install what it names."
    if isinstance(spec, CustomOptimizer) and (slot := spec.unnamed_wrapped()):
        return f"It was given AdamW to wrap. Try +optimizer.{slot}=torch.optim.SGD."
    return "Change its arguments, or choose another optimizer."


def refuse_setup(
    spec: OptimizerSpec, traits: Traits, accumulates: bool, scales_loss: bool, ranks: int
) -> None:
    if not (traits.replays or traits.reads_loss):
        return
    habit = f"{label(spec)} evaluates the loss itself within each update"
    if accumulates:
        raise UserError(
            f"{habit}, and would see only the last of the accumulated batches. "
            "Set trainer.accumulate_grad_batches=1, and raise data.batch_size instead."
        )
    if scales_loss:
        raise UserError(
            f"{habit}, which the loss scaling of 16-mixed does not allow. "
            "Use trainer.precision=bf16-mixed or trainer.precision=32."
        )
    if ranks > 1 and traits.reads_loss:
        raise UserError(
            f"{habit} and steers by its value, so {ranks} ranks with different rows would take "
            "different steps. Set trainer.devices=1 and trainer.num_nodes=1."
        )


def check_state(spec: OptimizerSpec, groups: Groups, traits: Traits) -> None:
    """Refuses state that no checkpoint can hold, and warns of state that does not come back."""
    if type(spec) in PLAIN:
        return
    plain = Trial(spec, groups, traits.needs_graph).run()
    try:
        saved = plain.saved_state()
    except Exception as error:
        raise UserError(
            f"{label(spec)} has state that a checkpoint cannot hold ({error}). "
            "Its state_dict must be tensors, numbers, text, and lists or dicts of them."
        ) from error
    try:
        torch.load(saved, weights_only=True)
        exact = Trial(spec, groups, traits.needs_graph).run(resume=True).ends_as(plain)
    except pickle.UnpicklingError:
        pass  # The first checkpoint warns of this, and names the objects.
    except Exception as error:
        warn(f"this run cannot be resumed: {label(spec)} fails on its own saved state ({error}).")
    else:
        if not exact:
            warn(f"a resume will not be exact: {label(spec)} does not save all of its state.")
