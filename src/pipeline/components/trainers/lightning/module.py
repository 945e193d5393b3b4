"""The LightningModule for plain networks, and the feeds that give Lightning a split's batches.

A feed takes the place of a DataLoader for built-in models and built-in data. Each of its batches
depends on the plan alone, so a resume can start at any batch.
"""

import dataclasses
import inspect
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from pipeline.components.data.custom.loaders import LoaderSplit
from pipeline.components.optim.build import build_update
from pipeline.components.optim.roles import Setup
from pipeline.components.optim.update import running_statistics
from pipeline.core.compat.lightning import LightningModule
from pipeline.core.compat.torch import BatchNorm
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Batch, Plan, Split
from pipeline.core.plugin.optimizer import OptimizerSpec

ScaledBatch = tuple[Any, torch.Tensor, torch.Tensor | None, float]
_TORCH_OWN = (SGD, Adam, AdamW)
_LOADER_ATTRIBUTES = ("dataset", "batch_size", "collate_fn", "drop_last", "num_workers")
_SAMPLERS = ("sampler", "batch_sampler")


def configure_update(module: Any, spec: OptimizerSpec, setup: Setup) -> Optimizer:
    """Builds our optimizer, and has Lightning step it through our update."""
    trainer = module.trainer

    def count_steps() -> int | None:
        steps = trainer.estimated_stepping_batches
        return int(steps) if 0 < steps < math.inf else None

    setup = dataclasses.replace(setup, count_steps=count_steps)
    update = trainer.precision_plugin.update = build_update(spec, setup.model, setup=setup)
    return update.optimizer


class Supervised(LightningModule):
    """Trains any network on batches of inputs, targets, row weights and a scale for the loss."""

    def __init__(
        self,
        network: nn.Module,
        loss: Callable[..., torch.Tensor],
        optimizer: OptimizerSpec,
        compiled: bool = False,
        optimizer_setup: Setup | None = None,
    ) -> None:
        super().__init__()
        self.network, self.optimizer_spec = network, optimizer
        self.optimizer_setup = optimizer_setup or Setup.without_data(network, optimizer.head)
        self.batch_loss = torch.compile(self._loss) if compiled else self._loss
        self.criterion = loss
        self.losses: list[torch.Tensor] = []
        """The loss of each pass over the current batch. An optimizer such as SAM makes several."""

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets plain attributes dozens of times a step, and nn.Module's checks add up.
        if name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, inputs: Any) -> Any:
        return self.network(inputs)

    def _loss(
        self, inputs: Any, targets: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        return self.criterion(self.network(inputs), targets, weights)

    def training_step(self, batch: ScaledBatch, batch_idx: int) -> torch.Tensor:
        inputs, targets, weights, scale = batch
        if targets.shape[0] > 1:
            loss = self.batch_loss(inputs, targets, weights)
        else:
            with running_statistics(self._layers_with_one_row(), True):
                loss = self.batch_loss(inputs, targets, weights)
        loss = loss if scale == 1 else loss * scale
        self.losses.append(loss.detach())
        return loss

    # Lightning inspects this method in every step; a ready signature halves the time of that.
    training_step.__signature__ = inspect.signature(training_step)  # type: ignore[attr-defined]

    def _layers_with_one_row(self) -> nn.Module:
        """Returns the layers that see a single row when this rank's part of the batch is one.

        SyncBatchNorm sees the rows of all ranks, and must run on all of them or on none.
        """
        feed: Any = self.trainer.train_dataloader
        rows_on_all_ranks, _ = feed.sizes[0]
        if rows_on_all_ranks == 1 or self.trainer.world_size == 1:
            return self.network
        norms = [layer for layer in self.network.modules() if isinstance(layer, BatchNorm)]
        return nn.ModuleList(norm for norm in norms if not isinstance(norm, nn.SyncBatchNorm))

    def validation_step(self, batch: ScaledBatch, batch_idx: int) -> torch.Tensor:
        return self._loss(*batch[:3])

    test_step = validation_step

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        if type(optimizer) not in _TORCH_OWN:
            return optimizer.zero_grad()
        # This does what `zero_grad` does, without its slow profiler and compiler wrappers.
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = None

    def backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        self.plugin.update.backward(loss)

    def transfer_batch_to_device(
        self, batch: ScaledBatch, device: Any, dataloader_idx: int
    ) -> ScaledBatch:
        if device.type == "cpu":
            return batch
        inputs, targets, weights, scale = batch
        weights = None if weights is None else weights.to(device, non_blocking=True)
        return inputs.to(device, non_blocking=True), targets.to(device), weights, scale

    def configure_optimizers(self) -> Optimizer:
        self.plugin: Any = self.trainer.precision_plugin
        return configure_update(self, self.optimizer_spec, self.optimizer_setup)


def loaders_of(split: Split) -> list[Split]:
    """Returns a split for each loader, since a DataModule may give several for one split."""
    return [split, *split.further] if isinstance(split, LoaderSplit) else [split]


def limited_count(split: Split, plan: Plan, limit: float, purpose: str) -> int | None:
    """Returns the number of batches in a pass, under a limit that is a count or a fraction."""
    count = split.batch_count(plan)
    if isinstance(limit, int):
        return limit if count is None else min(count, limit)
    if limit == 1:
        return count
    if count is None:
        raise UserError(f"The {purpose} data has no length, so limit its batches by a count.")
    if int(count * limit) == 0:
        raise UserError(f"{limit} of {count} {purpose} batches is less than one. Raise the limit.")
    return int(count * limit)


class Feed:
    """One pass over a split. `raw` gives batches as a user's LightningModule takes them."""

    def __init__(self, split: Split, plan: Plan, *, raw: bool) -> None:
        self.split, self.plan, self.raw = split, plan, raw

    def __getattr__(self, name: str) -> Any:
        """Passes on the loader's attributes, for code that reads `trainer.train_dataloader`."""
        is_users = name in _SAMPLERS and isinstance(self.split, LoaderSplit)
        if name not in _LOADER_ATTRIBUTES and not is_users:
            raise AttributeError(name)
        if name == "batch_size" and not isinstance(self.split, LoaderSplit):
            return self.plan.batch_size
        return getattr(getattr(self.split, "loader", None), name)

    def __len__(self) -> int:
        count = self.split.batch_count(self.plan)
        if count is None:
            raise TypeError("the length is unknown")  # Lightning then reads one batch ahead.
        return count

    def __iter__(self) -> Iterator[Any]:
        for batch in self.split.batches(self.plan):
            yield self._hand_out(batch, 1.0)

    def _hand_out(self, batch: Batch, scale: float) -> Any:
        if not self.raw:
            return batch.inputs, batch.targets, batch.weights, scale
        return [batch.inputs, batch.targets] if batch.original is None else batch.original


class TrainingFeed(Feed):
    """Gives the training batches of every epoch, starting at the position in `plan`."""

    def __init__(self, split: Split, plan: Plan, trainer: Any, *, raw: bool) -> None:
        super().__init__(split, plan, raw=raw)
        self.trainer = trainer
        self.sizes: deque[tuple[int, float]] = deque()
        """The rows and the weight of each batch handed out, until they are taken."""
        self.accumulates = not raw
        """Whether to weigh each batch against the others of its update."""

    def __iter__(self) -> Iterator[Any]:
        trainer = self.trainer
        is_first = trainer.current_epoch == self.plan.epoch
        plan = dataclasses.replace(
            self.plan,
            epoch=trainer.current_epoch,
            start=self.plan.start if is_first else 0,
            skipped_rows=self.plan.skipped_rows if is_first else 0,
            rank=trainer.global_rank,
            device=trainer.strategy.root_device,
        )
        self.sizes.clear()
        limit = trainer.num_training_batches - plan.start
        batches = self.split.batches(plan)
        batches = itertools.islice(batches, limit if isinstance(limit, int) else None)
        size = trainer.accumulate_grad_batches if self.accumulates else 1
        while window := list(itertools.islice(batches, size)):
            total = sum(batch.weight for batch in window)
            for batch in window:
                # Lightning and DDP average evenly over batches and ranks. The scale makes that a
                # mean over the update's rows, however they fall.
                parts = size * plan.world_size
                self.sizes.append((batch.rows, batch.weight))
                yield self._hand_out(batch, parts * batch.share * batch.weight / total)
