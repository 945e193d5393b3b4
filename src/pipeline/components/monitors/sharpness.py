"""Measures sharpness: the largest eigenvalue of the training loss's Hessian."""

import copy
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline.components.data.custom.splits import DatasetSplit
from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.data.splits import IndexedSplit
from pipeline.components.models.check import is_lightning_module
from pipeline.components.models.loss import build_loss
from pipeline.components.optim.update import training_loss
from pipeline.core.compat.torch import BatchNorm
from pipeline.core.console import warn_once
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import Plan
from pipeline.core.plugin.monitor import Monitor, MonitorContext, StepReport

TOLERANCE = 1e-3
MOST_PRODUCTS = 100


class SharpnessMonitor(Monitor):
    """Works on a copy of the model and on rows of its own, so training cannot notice it."""

    def __init__(self, context: MonitorContext, interval: int, rows: int) -> None:
        self._context, self._interval = context, interval
        config, data = context.config, context.data
        if is_lightning_module(context.model):
            raise UserError(
                "monitor=sharpness cannot compute a LightningModule's loss without running its "
                "training_step, which could change the training. Give its network as the model."
            )
        split = data.splits.get("train") if data else None
        if data is None or not isinstance(split, IndexedSplit | DatasetSplit):
            raise UserError(
                "monitor=sharpness reads training rows of its own, which would disturb a stream "
                "or your own loader. Use built-in data, or a Dataset that can be indexed."
            )
        self._loss = build_loss(config.model, data.schema)
        plan = Plan(min(config.data.batch_size, rows), training=True, shuffle=True)
        with isolated_randomness(0):
            count = math.ceil(rows / plan.batch_size)
            self._batches = list(itertools.islice(split.batches(plan), count))

    def on_step(self, report: StepReport) -> None:
        if report.step % self._interval:
            return
        # The fast kernels for attention and for recurrent layers have no second derivative.
        with (
            isolated_randomness(0),
            torch.enable_grad(),
            sdpa_kernel(SDPBackend.MATH),
            torch.backends.cudnn.flags(enabled=False),
        ):
            sharpness = self._measure()
        metrics = {"sharpness/eigenvalue": sharpness}
        if report.lr is not None:
            metrics["sharpness/times_lr"] = sharpness * report.lr
        self._context.log(metrics)

    def _measure(self) -> float:
        model = _measurable_copy(self._context.model)
        params = [param for param in model.parameters() if param.requires_grad]
        sizes = [param.numel() for param in params]
        total_weight = sum(batch.weight for batch in self._batches)

        def times_hessian(vector: Tensor) -> Tensor:
            product = torch.zeros_like(vector)
            for batch in self._batches:
                loss = training_loss(model, self._loss, batch, vector.device)
                slope = _flat_gradient(loss, params, create_graph=True) @ vector
                if slope.requires_grad:  # A loss that is linear in the weights has no curvature.
                    product += _flat_gradient(slope, params) * (batch.weight / total_weight)
            return product

        return largest_eigenvalue(times_hessian, torch.randn(sum(sizes)).to(params[0]))


def _measurable_copy(model: nn.Module) -> nn.Module:
    """Returns a copy without dropout, whose batch norm uses the statistics that training does."""
    # A layer may cache a result of the last forward pass, which deepcopy refuses to copy.
    cached = [value for layer in model.modules() for value in vars(layer).values()]
    detached = {id(v): v.detach().clone() for v in cached if isinstance(v, Tensor) and v.grad_fn}
    model = copy.deepcopy(model, detached)
    for layer in model.modules():
        # SyncBatchNorm would wait for the other ranks, which run no monitors.
        if not isinstance(layer, BatchNorm) or isinstance(layer, nn.SyncBatchNorm):
            layer.training = False
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            layer.sparse = False
    has_16_bits = any(param.dtype.itemsize == 2 for param in model.parameters())
    return model.float() if has_16_bits else model


def _flat_gradient(value: Tensor, params: list[nn.Parameter], create_graph: bool = False) -> Tensor:
    parts = torch.autograd.grad(value, params, create_graph=create_graph, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def largest_eigenvalue(multiply: Callable[[Tensor], Tensor], start: Tensor) -> float:
    """Returns a symmetric matrix's most positive eigenvalue, by the Lanczos method.

    Power iteration would return the one of the largest size, which may be negative.
    """
    vector, previous = start / start.norm(), torch.zeros_like(start)
    tridiagonal = torch.zeros(MOST_PRODUCTS + 1, MOST_PRODUCTS + 1, dtype=torch.float64)
    beta = 0.0
    for index in range(MOST_PRODUCTS):
        rest = multiply(vector) - beta * previous
        alpha = float(rest @ vector)
        rest -= alpha * vector
        beta = float(rest.norm())
        if not math.isfinite(beta):
            return math.nan
        # `eigh` reads only the lower triangle.
        tridiagonal[index, index], tridiagonal[index + 1, index] = alpha, beta
        values, vectors = torch.linalg.eigh(tridiagonal[: index + 1, : index + 1])
        error_bound = beta * abs(float(vectors[-1, -1]))
        if error_bound <= TOLERANCE * abs(float(values[-1])):
            break
        vector, previous = rest / beta, vector
    else:
        warn_once(f"sharpness did not converge in {MOST_PRODUCTS} iterations, and may be too low.")
    return float(values[-1])
