"""A user's batch hooks, for the passes that call `forward` outside Lightning's loops."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from pipeline.compat.lightning import is_instance, overrides
from pipeline.compat.torch import tree_leaves
from pipeline.console import warn_once
from pipeline.data.custom.batches import convert, inputs_and_targets
from pipeline.data.custom.datamodule import BATCH_HOOKS
from pipeline.data.custom.loaders import LoaderSplit
from pipeline.data.randomness import isolated_randomness
from pipeline.plugin.data import Batch, Data, Plan, Split

_PROBE = Plan(2)


def forward_needs_hooks(split: Split, module: Any, data: Data) -> bool:
    """Not so if the hooks only watch, act only in training, or do what `forward` does as well."""
    if not is_instance(module, "LightningModule") or not any(_own_hooks(module, data)):
        return False
    with torch.no_grad(), isolated_randomness(0):
        twin = _twin(module, {}).eval()
        changes = _changes(split.batches(_PROBE), lambda raw: _call_hooks(raw, twin, data))
        return changes and not _forward_repeats_hooks(split, twin, data)


def datamodule_changes_batches(split: Split) -> bool:
    if not isinstance(split, LoaderSplit) or (hooks := split.hooks) is None:
        return False
    return _changes(split.loader_batches(_PROBE, None), lambda raw: hooks(raw, _PROBE))


class Hooked(Split):
    def __init__(self, split: Split, module: Any, data: Data) -> None:
        self.split, self.rows, self.module, self.data = split, split.rows, module, data

    def batches(self, plan: Plan) -> Iterator[Batch]:
        twin = _twin(self.module, {})
        for batch in self.split.batches(plan):
            if (hooked := self._through_hooks(batch, twin)) is None:
                warn_once(
                    "the usual metrics cannot read the batches that your hooks return, so they "
                    "call `forward` on the batches as they were loaded."
                )
                yield batch
            elif hooked.rows:
                yield hooked

    def _through_hooks(self, batch: Batch, twin: Any) -> Batch | None:
        _, given = inputs_and_targets(raw := _raw(batch))
        raw = _call_hooks(raw, twin, self.data)
        inputs, targets = inputs_and_targets(raw[:2] if isinstance(raw, list | tuple) else raw)
        if not (tensors := _tensors(dict(inputs) if isinstance(inputs, dict) else inputs)):
            return None
        # The metrics cannot read targets of another kind, such as one-hot rows.
        if not isinstance(targets, torch.Tensor) or _kind(targets) != _kind(given):
            targets = given
        if (rows := len(tensors[0])) != len(given):  # A hook may drop rows.
            if rows != len(targets) or batch.weights is not None:
                return None
            batch = batch._replace(rows=rows, weight=float(rows))
        if batch.original is not None and rows:
            inputs, targets = convert(self.data.schema, (inputs, targets))
        return batch._replace(inputs=inputs, targets=targets)


def _kind(targets: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
    return targets.shape[1:], targets.dtype


def _twin(value: Any, made: dict[int, Any]) -> Any:
    """A copy that shares the parameters, so that a hook may change its buffers and attributes."""
    if isinstance(value, torch.nn.Module):
        if id(value) not in made:  # Layers may be shared, or refer to their parent.
            made[id(value)] = twin = object.__new__(type(value))
            vars(twin).update(_twin(vars(value), made))
        return made[id(value)]
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _twin(item, made)) for key, item in value.items())
    if type(value) is torch.Tensor:
        return value.clone()
    return value.copy() if type(value) in (list, set) else value


def _forward_repeats_hooks(split: Split, twin: Any, data: Data) -> bool:
    """Whether `forward`, given loaded inputs, passes a layer what the hooks make of them."""
    passed: list[torch.Tensor] = []
    with suppress(Exception):  # A forward with another purpose is no fault.
        hooked = next(Hooked(split, twin, data).batches(_PROBE)).inputs.flatten().float()
        loaded = next(split.batches(_PROBE)).inputs.to(twin.device)

        def is_hooked(inputs: torch.Tensor) -> bool:
            values = inputs.flatten().to(hooked)
            return values.shape == hooked.shape and values.allclose(hooked, atol=1e-6)

        if not is_hooked(loaded):
            for layer in twin.modules():
                layer.register_forward_pre_hook(lambda _, inputs: passed.extend(_tensors(inputs)))
            twin(loaded)
            return any(map(is_hooked, passed))
    return False


def _changes(batches: Iterator[Batch], hooks: Callable[[Any], Any]) -> bool:
    try:
        tensors = _tensors(raw := _raw(next(batches)))
        values = [tensor.clone() for tensor in tensors]
        after = _tensors(hooks(raw))
    except Exception:  # They may need the real Trainer.
        return True
    is_same = list(map(id, after)) == list(map(id, tensors))
    return not (is_same and all(map(torch.equal, after, values)))


def _own_hooks(module: Any, data: Data) -> list[bool]:
    """A DataModule's hook takes the place of the module's, and the split has called it."""
    return [overrides(module, h) and not overrides(data.datamodule, h) for h in BATCH_HOOKS]


def _call_hooks(raw: Any, module: Any, data: Data) -> Any:
    before, _, after = _own_hooks(module, data)
    raw = module.on_before_batch_transfer(raw, 0) if before else raw
    raw = module.transfer_batch_to_device(raw, module.device, 0)
    return module.on_after_batch_transfer(raw, 0) if after else raw


def _raw(batch: Batch) -> Any:
    return [batch.inputs, batch.targets] if batch.original is None else batch.original


def _tensors(batch: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
