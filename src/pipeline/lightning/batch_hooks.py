"""A LightningModule's own batch hooks, for the passes that call its `forward` outside Lightning."""

from collections.abc import Iterator
from typing import Any

import torch

from pipeline.compat.lightning import overrides
from pipeline.compat.torch import tree_leaves
from pipeline.data.custom.batches import convert
from pipeline.data.custom.datamodule import BATCH_HOOKS
from pipeline.plugin.data import Batch, Data, Plan, Split


def changes_batches(split: Split, module: Any, data: Data) -> bool:
    """Hooks that only watch, or that act only in training, need no further calls."""
    if not any(_own_hooks(module, data)):
        return False
    try:
        raw = _raw(next(split.batches(Plan(2))))
        tensors = _tensors(raw)
        values = [tensor.clone() for tensor in tensors]
        after = _tensors(_call_hooks(raw, module, data))
    except Exception:  # They may need the real Trainer.
        return True
    is_same = list(map(id, after)) == list(map(id, tensors))
    return not (is_same and all(map(torch.equal, after, values)))


class Hooked(Split):
    def __init__(self, split: Split, module: Any, data: Data) -> None:
        self.split, self.rows, self.module, self.data = split, split.rows, module, data

    def batches(self, plan: Plan) -> Iterator[Batch]:
        for batch in self.split.batches(plan):
            raw = _call_hooks(_raw(batch), self.module, self.data)
            inputs, targets = raw if batch.original is None else convert(self.data.schema, raw)
            yield batch._replace(inputs=inputs, targets=targets)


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
