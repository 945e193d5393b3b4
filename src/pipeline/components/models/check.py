"""Tries a model and its loss on real rows, so that a mistake is explained before a run exists."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.components.models.loss import Loss
from pipeline.components.models.networks import Embedded
from pipeline.components.tasks import task_of
from pipeline.core.compat.lightning import is_instance
from pipeline.core.console import short_path
from pipeline.core.errors import UserError
from pipeline.core.machine import is_out_of_memory
from pipeline.core.plugin.data import Data, NamedTensors, Plan

# Few layers have this size, so a swapped axis does not pass by luck.
TRIAL_ROWS = 3
# PyTorch only warns, in these words, when it broadcasts targets of the wrong shape.
BROADCAST = "Using a target size"
_RESHAPING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Clone", "Alias")


def is_lightning_module(model: nn.Module) -> bool:
    return is_instance(model, "LightningModule")


def check_model(
    model: nn.Module, data: Data, loss: Loss | None = None, is_resume: bool = False
) -> None:
    """Raises UserError if the model or the loss does not fit the data.

    The trial also gives lazy layers their weights. A LightningModule is not tried, because it has
    its own conventions. A resume skips the checks that older releases did not make.
    """
    for name, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, torch.Tensor):
            raise UserError(
                f"model: its state '{name}' is a {type(value).__name__}, and a run's weights hold "
                "only tensors. Return a tensor from get_extra_state, or use a buffer."
            )
        if value.layout != torch.strided:
            raise UserError(
                f"model: its state '{name}' is sparse, and a run's weights hold only dense "
                "tensors. Register it with `persistent=False`, or make it dense."
            )
    if is_lightning_module(model) or data.schema.task is None:
        return
    batch = next(data.splits["train"].batches(Plan(TRIAL_ROWS, training=True)))
    network = model.network if isinstance(model, Embedded) else model
    name = type(network).__name__
    task = task_of(data.schema)
    wanted = list(task.output_shape(batch.targets))
    needs = f"outputs of shape {_shape(wanted)}, {task.output_meaning}"
    given = [_describe(batch.inputs)]
    hook = network.register_forward_pre_hook(lambda _, args: given.extend(map(_describe, args)))
    try:
        with hook, trial_mode(model):
            outputs = model(batch.inputs.cpu())
    except (RuntimeError, ValueError, IndexError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UserError(
                f"model: {name} is too large for memory. Make it smaller, or use a machine with "
                f"more memory.\n{_cause(error)}"
            ) from error
        if not _is_misfit(error):
            raise
        raise UserError(
            f"model: {name} cannot read this data. It gets {given[-1]}, and must give {needs}.\n"
            f"{_cause(error)}"
        ) from error
    if not isinstance(outputs, torch.Tensor) or list(outputs.shape) != wanted:
        raise UserError(f"model: {name} gave {_describe(outputs)}. This data needs {needs}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"model: {name} has no parameters to train.")
    is_in_unit_range = outputs.min() >= 0 and outputs.max() <= 1
    needs_logits = data.schema.task in ("classification", "multilabel") and not is_resume
    if needs_logits and is_in_unit_range and ends_in_probabilities(model, batch.inputs.cpu()):
        raise UserError(
            f"model: {name} ends in a sigmoid or a softmax, but the loss, the metrics and the "
            "exports take its outputs for logits. Remove that step. In place of BCELoss, use the "
            "default loss."
        )
    if loss is not None:
        weights = None if batch.weights is None else batch.weights.cpu()
        _check_loss(loss, outputs, batch.targets.cpu(), weights)
        if not is_resume:
            _refuse_sum(loss, outputs, batch.targets.cpu())


def _refuse_sum(loss: Loss, outputs: torch.Tensor, targets: torch.Tensor) -> None:
    with torch.random.fork_rng(devices=[]):
        once = loss(outputs, targets, None)
        twice = loss(torch.cat([outputs, outputs]), torch.cat([targets, targets]), None)
    if once.isfinite() and once != 0 and torch.isclose(twice, 2 * once, rtol=1e-4, atol=0):
        raise UserError(
            "model.loss doubles when its rows are given twice, so it is a sum, and the scores "
            "would depend on the size of the batches. Return the mean, or one value per row."
        )


def ends_in_probabilities(model: nn.Module, inputs: Any) -> bool:
    """Returns whether autograd's graph shows a sigmoid or a softmax as the network's last step."""
    network = model.network if isinstance(model, Embedded) else model
    results: list[Any] = []
    # This hook runs before ours, one of which turns a single logit into two.
    hook = network.register_forward_hook(lambda *call: results.append(call[-1]), prepend=True)
    with hook, trial_mode(model), torch.enable_grad():
        model(inputs)
    step = getattr(results[-1], "grad_fn", None)
    while step and step.name().startswith(_RESHAPING):
        step = step.next_functions[0][0]
    return bool(step and step.name().startswith(("Sigmoid", "Softmax")))


def _check_loss(
    loss: Loss, outputs: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor | None
) -> None:
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("error", BROADCAST)
            loss(outputs, targets, weights)
    except (RuntimeError, ValueError, IndexError, UserWarning) as error:
        if not _is_misfit(error):
            raise
        raise UserError(
            f"model.loss does not fit this task. It gets outputs as {_describe(outputs)} and "
            f"targets as {_describe(targets)}.\n{_cause(error)}"
        ) from error


@contextmanager
def trial_mode(model: nn.Module) -> Iterator[None]:
    """Runs the model without changing its batch statistics, its modes or the random state."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _is_misfit(error: Exception) -> bool:
    """Returns whether torch refused a shape or a type, and the user did not raise the error."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    # Torch's compiled operators raise RuntimeError, from the line that called them.
    from_operator = type(error) is RuntimeError and not (last.line or "").startswith("raise")
    return from_operator or _in_torch(last)


def _in_torch(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(Path(torch.__file__).parent)


def _cause(error: Exception) -> str:
    package = Path(__file__).parents[2]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not _in_torch(frame) and not Path(frame.filename).is_relative_to(package)
    ]
    place = f" at {short_path(Path(frames[-1].filename))}:{frames[-1].lineno}" if frames else ""
    return f"PyTorch said{place}: {error}"


def _shape(sizes: list[int]) -> str:
    return f"[{', '.join(['rows', *map(str, sizes[1:])])}]"


def _describe(value: object) -> str:
    if isinstance(value, NamedTensors):
        return ", ".join(f"{name} as {_describe(item)}" for name, item in value.items())
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    sizes = list(value.shape)
    shape = _shape(sizes) if sizes[:1] == [TRIAL_ROWS] else sizes
    return f"{str(value.dtype).removeprefix('torch.')} of shape {shape}"
