"""A user's batch hooks, for the passes that call `forward` outside Lightning's loops."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from pipeline.compat.lightning import is_instance, overrides
from pipeline.compat.torch import tree_leaves
from pipeline.data.custom.batches import convert, inputs_and_targets
from pipeline.data.custom.datamodule import BATCH_HOOKS
from pipeline.data.custom.loaders import LoaderSplit
from pipeline.models.check import trial_mode
from pipeline.plugin.data import Batch, Data, Plan, Split

_PROBE = Plan(2)


def module_changes_batches(split: Split, module: Any, data: Data) -> bool:
    """Hooks that only watch, or that act only in training, need no further calls."""
    if not is_instance(module, "LightningModule") or not any(_own_hooks(module, data)):
        return False
    with trial_mode(module):
        return _changes(split.batches(_PROBE), lambda raw: _call_hooks(raw, module, data))


def datamodule_changes_batches(split: Split) -> bool:
    if not isinstance(split, LoaderSplit) or (hooks := split.hooks) is None:
        return False
    return _changes(split.loader_batches(_PROBE, None), lambda raw: hooks(raw, _PROBE))


class Hooked(Split):
    def __init__(self, split: Split, module: Any, data: Data) -> None:
        self.split, self.rows, self.module, self.data = split, split.rows, module, data

    def batches(self, plan: Plan) -> Iterator[Batch]:
        for batch in self.split.batches(plan):
            _, given = inputs_and_targets(raw := _raw(batch))
            raw = _call_hooks(raw, self.module, self.data)
            inputs, targets = inputs_and_targets(raw[:2] if isinstance(raw, list | tuple) else raw)
            # The metrics cannot read targets of another kind, such as one-hot rows.
            if targets is None or (targets.shape, targets.dtype) != (given.shape, given.dtype):
                targets = given
            if batch.original is not None:
                inputs, targets = convert(self.data.schema, (inputs, targets))
            yield batch._replace(inputs=inputs, targets=targets)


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
