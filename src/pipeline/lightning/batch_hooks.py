"""A LightningModule's own batch hooks, for the passes that call its `forward` outside Lightning."""

from collections.abc import Iterator
from typing import Any

from pipeline.compat.lightning import overrides
from pipeline.data.custom.batches import convert
from pipeline.data.custom.datamodule import BATCH_HOOKS
from pipeline.plugin.data import Batch, Data, Plan, Split


def through_hooks(split: Split, module: Any, data: Data) -> Split:
    # A DataModule's hook takes the place of the module's, and the split has already called it.
    hooks = [h for h in BATCH_HOOKS if overrides(module, h) and not overrides(data.datamodule, h)]
    return _Hooked(split, module, hooks, data) if hooks else split


class _Hooked(Split):
    def __init__(self, split: Split, module: Any, hooks: list[str], data: Data) -> None:
        self.split, self.rows = split, split.rows
        self.module, self.hooks, self.schema = module, hooks, data.schema

    def batches(self, plan: Plan) -> Iterator[Batch]:
        module, (before, _, after) = self.module, (hook in self.hooks for hook in BATCH_HOOKS)
        for batch in self.split.batches(plan):
            raw = [batch.inputs, batch.targets] if batch.original is None else batch.original
            raw = module.on_before_batch_transfer(raw, 0) if before else raw
            raw = module.transfer_batch_to_device(raw, module.device, 0)
            raw = module.on_after_batch_transfer(raw, 0) if after else raw
            inputs, targets = raw if batch.original is None else convert(self.schema, raw)
            yield batch._replace(inputs=inputs, targets=targets)
