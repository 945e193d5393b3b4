"""The one LightningModule, which trains any network on (input, target) batches."""

import inspect
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import SGD, Adam, AdamW, Optimizer

from pipeline.optim.build import build_optimizer
from pipeline.plugin.optimizer import OptimizerSpec

Scaled = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, float]
_TORCH_OWN = (SGD, Adam, AdamW)


class Supervised(pl.LightningModule):
    def __init__(
        self,
        network: nn.Module,
        loss: Callable[..., torch.Tensor],
        optimizer: OptimizerSpec,
        compiled: bool,
    ) -> None:
        super().__init__()
        self.network, self.optimizer_spec = network, optimizer
        self.batch_loss = torch.compile(self._loss) if compiled else self._loss
        self.criterion = loss
        self.losses: list[torch.Tensor] = []
        """One for each pass over the current batch; an optimizer such as SAM makes several."""

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets these dozens of times a step, and nn.Module's checks of each add up.
        if name in ("_current_fx_name", "log", "log_dict"):
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, inputs: torch.Tensor) -> Any:
        return self.network(inputs)

    def _loss(
        self, inputs: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        return self.criterion(self.network(inputs), targets, weights)

    def training_step(self, batch: Scaled, batch_idx: int) -> torch.Tensor:
        inputs, targets, weights, scale = batch
        # One row has no batch statistics, so it is normalised by the running ones.
        paused = self._training_batch_norms() if len(targets) == 1 else ()
        for layer in paused:
            layer.eval()
        loss = self.batch_loss(inputs, targets, weights)
        for layer in paused:
            layer.train()
        loss = loss if scale == 1 else loss * scale
        self.losses.append(loss.detach())
        return loss

    # Lightning inspects this method in every step; a ready signature halves the time of that.
    training_step.__signature__ = inspect.signature(training_step)  # type: ignore[attr-defined]

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        if type(optimizer) not in _TORCH_OWN:
            return optimizer.zero_grad()
        # The same, without the profiler's and the compiler's wrappers.
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = None

    def backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        # Optimizers that estimate the Hessian differentiate the gradients again.
        loss.backward(create_graph=self.needs_graph)

    def _training_batch_norms(self) -> tuple[nn.Module, ...]:
        return tuple(m for m in self.network.modules() if isinstance(m, _BatchNorm) and m.training)

    def transfer_batch_to_device(self, batch: Scaled, device: Any, dataloader_idx: int) -> Scaled:
        if device.type == "cpu":
            return batch
        inputs, targets, weights, scale = batch
        weights = None if weights is None else weights.to(device, non_blocking=True)
        return inputs.to(device, non_blocking=True), targets.to(device), weights, scale

    def configure_optimizers(self) -> Optimizer:
        optimizer = build_optimizer(self.optimizer_spec, self.network)
        self.needs_graph = getattr(optimizer, "needs_graph", False)
        return optimizer
