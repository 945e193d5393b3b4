"""Tells whether a module's step compares its outputs with the batch's targets as they are.

A step may rescale, shift or renumber the targets first. Its network then predicts other values,
and the usual metrics, which read the batch's own targets, would be wrong.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipeline.components.data.custom.batches import convert, inputs_and_targets
from pipeline.components.tasks import task_of
from pipeline.core.compat.torch import tree_leaves
from pipeline.core.plugin.data import Schema

# These take only the type or the shape of their second tensor.
_CONVERSIONS = (
    *(torch.Tensor.to, torch.Tensor.type_as),
    *(torch.Tensor.view_as, torch.Tensor.reshape_as, torch.Tensor.expand_as),
)
# These read the outputs as logarithms, which are not in the targets' units.
_LOSSES_OF_LOGARITHMS = (
    *(functional.binary_cross_entropy_with_logits, functional.cross_entropy),
    *(functional.kl_div, functional.poisson_nll_loss),
)


def targets_for(schema: Schema, outputs: torch.Tensor, batch: Any) -> torch.Tensor | None:
    """Returns the batch's targets as the metrics read them, if the outputs have their shape."""
    fitted = (_fitted(schema, outputs, targets) for targets in _candidates(batch))
    return next((targets for targets in fitted if targets is not None), None)


def _candidates(batch: Any) -> list[torch.Tensor]:
    if isinstance(batch, list | tuple):
        found = list(batch[1:])  # A hook may put one-hot rows before the labels.
    else:
        found = [inputs_and_targets(batch)[1]] if isinstance(batch, Mapping) else []
    return [targets for targets in found if _is_dense(targets)]


def _fitted(schema: Schema, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor | None:
    if schema.task is None or not outputs.is_floating_point():
        return None
    if targets.shape[:1] != (len(outputs),):
        return None
    task = task_of(schema)
    if outputs.ndim > 2:  # There is a target for each token.
        is_fit = not targets.is_floating_point()
    else:
        is_fit = targets[0].numel() == (1 if task.has_classes else schema.outputs)
        targets = convert(schema, (outputs, targets))[1] if is_fit else targets
    return targets if is_fit and outputs.shape == task.output_shape(targets) else None


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _has_values_of(tensor: torch.Tensor, original: torch.Tensor) -> bool:
    """Returns whether a tensor holds the original's values, in any shape and precision."""
    if tensor.numel() != original.numel():
        return False
    if tensor.is_floating_point():
        original = original.to(tensor.dtype)
    given, wanted = tensor.detach().flatten(), original.detach().flatten().to(tensor.device)
    return bool(((given == wanted) | (given.isnan() & wanted.isnan())).all())


class _TargetUse:
    """What a step has done with one tensor of its batch."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.original = tensor.detach().clone()
        self.same_values = [tensor]
        """The tensor, and what the step has made of it with the same values."""
        self.compared_with: list[torch.Tensor] = []
        """Copies of the tensors of the same size that it was compared with."""
        self.was_compared = self.was_changed = False

    def is_among(self, tensors: list[torch.Tensor]) -> bool:
        known = (tensor for tensor in tensors if any(tensor is same for same in self.same_values))
        # The values are checked again, since the step may have changed them in place.
        return any(_has_values_of(tensor, self.original) for tensor in known)

    def note_call(self, function: Callable[..., Any], tensors: list[torch.Tensor]) -> None:
        size = self.original.numel()
        if function in _CONVERSIONS or not size:
            return
        others = [t for t in tensors if not any(t is same for same in self.same_values)]
        has_rows = any(other.numel() % size == 0 for other in others)
        self.was_compared |= has_rows or function is functional.one_hot
        if function not in _LOSSES_OF_LOGARITHMS:
            self.compared_with += [
                other.detach().clone() for other in others if other.numel() == size
            ]

    def note_result(self, result: torch.Tensor) -> None:
        if _has_values_of(result, self.original):
            self.same_values.append(result)
        else:
            self.was_changed = True


class TargetWatch(TorchFunctionMode):
    """Follows a batch's targets through the torch calls that are made inside a `with` block."""

    def __init__(self, batch: Any) -> None:
        super().__init__()
        self._uses = [_TargetUse(targets) for targets in _candidates(batch)]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if _is_dense(leaf)]
        uses = [use for use in self._uses if use.is_among(tensors)]
        for use in uses:
            use.note_call(func, tensors)
        result = func(*args, **kwargs)
        for use in uses if _is_dense(result) else ():
            use.note_result(result)
        return result

    def answered_by(self, schema: Schema, outputs: torch.Tensor) -> torch.Tensor | None:
        """Returns the targets as the metrics read them, if the outputs are answers to them."""
        for use in self._uses:
            targets = _fitted(schema, outputs, use.original)
            if targets is None:
                continue
            if task_of(schema).predicts_amounts:
                # Either side may be rescaled, so one call must have got both unchanged.
                holds = any(_has_values_of(other, outputs) for other in use.compared_with)
            else:
                holds = use.was_compared or not use.was_changed
            return targets if holds else None
        return None
