"""The one LightningModule, which trains any network on (input, target) batches."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from pipeline.compat.lightning import LightningModule
from pipeline.optim.build import build_update
from pipeline.optim.update import running_statistics
from pipeline.plugin.optimizer import OptimizerSpec

Scaled = tuple[Any, torch.Tensor, torch.Tensor | None, float]
_TORCH_OWN = (SGD, Adam, AdamW)


def configure_update(module: Any, network: nn.Module, spec: OptimizerSpec) -> Optimizer:
    """Builds our optimizer, and has Lightning step it through our update."""
    update = module.trainer.precision_plugin.update = build_update(spec, network)
    return update.optimizer


class Supervised(LightningModule):
    def __init__(
        self,
        network: nn.Module,
        loss: Callable[..., torch.Tensor],
        optimizer: OptimizerSpec,
        compiled: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.optimizer_spec = network, optimizer
        self.batch_loss = torch.compile(self._loss) if compiled else self._loss
        self.criterion = loss
        self.losses: list[torch.Tensor] = []
        """One for each pass over the current batch; an optimizer such as SAM makes several."""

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

    def training_step(self, batch: Scaled, batch_idx: int) -> torch.Tensor:
        inputs, targets, weights, scale = batch
        if targets.shape[0] > 1:
            loss = self.batch_loss(inputs, targets, weights)
        else:
            with running_statistics(self.network, True):
                loss = self.batch_loss(inputs, targets, weights)
        loss = loss if scale == 1 else loss * scale
        self.losses.append(loss.detach())
        return loss

    # Lightning inspects this method in every step; a ready signature halves the time of that.
    training_step.__signature__ = inspect.signature(training_step)  # type: ignore[attr-defined]

    def validation_step(self, batch: Scaled, batch_idx: int) -> torch.Tensor:
        return self._loss(*batch[:3])

    test_step = validation_step

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        if type(optimizer) not in _TORCH_OWN:
            return optimizer.zero_grad()
        # The same, without the profiler's and the compiler's wrappers.
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = None

    def backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        self.plugin.update.backward(loss)

    def transfer_batch_to_device(self, batch: Scaled, device: Any, dataloader_idx: int) -> Scaled:
        if device.type == "cpu":
            return batch
        inputs, targets, weights, scale = batch
        weights = None if weights is None else weights.to(device, non_blocking=True)
        return inputs.to(device, non_blocking=True), targets.to(device), weights, scale

    def configure_optimizers(self) -> Optimizer:
        self.plugin: Any = self.trainer.precision_plugin
        return configure_update(self, self.network, self.optimizer_spec)
