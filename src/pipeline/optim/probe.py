"""Learns how an optimizer behaves, from a few steps on small stand-ins for the parameters."""

import io
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from pipeline.errors import UserError
from pipeline.optim.closure import is_schedule_free, takes_closure
from pipeline.plugin.optimizer import OptimizerSpec

Groups = list[dict[str, Any]]
# Rectified optimizers stand still for their first few steps.
STEPS = 6
LARGEST_SIDE = 8


@dataclass(frozen=True)
class Traits:
    gradient_first: bool = False
    """It expects a backward pass before `step`, and may never call the closure."""
    replays: bool = False
    """It needs the gradient at weights of its own choosing."""
    reads_loss: bool = False
    """The loss's value steers it, as in a line search."""
    decays: bool = True
    """It applies `weight_decay` itself."""
    needs_graph: bool = False
    """It differentiates the gradients, to estimate curvature."""


def construct(spec: OptimizerSpec, groups: Groups) -> Optimizer:
    optimizer: Any = spec.build([group | {"params": list(group["params"])} for group in groups])
    if not isinstance(optimizer, Optimizer):
        raise UserError(
            f"optimizer={spec.name} built a {type(optimizer).__name__}, "
            "which is not a torch.optim.Optimizer. Use a subclass of it."
        )
    if is_schedule_free(optimizer):
        optimizer.train()  # type: ignore[attr-defined]
    return optimizer


def with_decay(spec: OptimizerSpec, groups: Groups, decay: float) -> tuple[OptimizerSpec, Groups]:
    change = {"weight_decay": decay}
    return spec.model_copy(update=change), [group | change for group in groups]


def observe(spec: OptimizerSpec, groups: Groups, needs_graph: bool = False) -> Traits:
    def trial(decay: float = 0.0, **how: Any) -> Trial:
        settings = with_decay(spec, groups, decay) if decayed else (spec, groups)
        return Trial(*settings, needs_graph).run(**how)

    def matches(**how: Any) -> bool:
        try:
            return trial(**how).ends_as(plain)
        except Exception:
            return False

    decayed = any(group.get("weight_decay") for group in groups)
    try:
        plain = trial()
    except RuntimeError as error:
        if needs_graph or "does not require grad" not in str(error):
            raise
        return observe(spec, groups, needs_graph=True)
    if hasattr(plain.optimizer, "backward") and plain.ends_as(Trial(spec, groups)):
        raise UserError(
            f"{type(plain.optimizer).__name__} moves no weight unless it runs the backward pass "
            "itself. Choose another class, or call it from your own LightningModule."
        )
    replays = plain.evaluated_elsewhere or max(plain.calls) > 1
    return Traits(
        gradient_first=min(plain.calls) == 0 or (replays and not matches(gradient_first=False)),
        replays=replays,
        # The second comparison rules out an optimizer that never repeats itself.
        reads_loss=not matches(true_loss=False) and matches(),
        decays=not decayed or not trial(decay=0.5).ends_as(plain),
        needs_graph=needs_graph,
    )


def ignores_closure(spec: OptimizerSpec, groups: Groups) -> bool:
    """Of an optimizer that fails on gradients: it must get them, for its fault to show."""
    try:
        return not any(Trial(spec, groups).run(gradient_first=False).calls)
    except Exception:
        return False


@contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """Rewinds the random state afterwards, so that trials and training all draw the same."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with (
            torch.random.fork_rng(devices, device_type=device.type),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _stand_in(group: dict[str, Any], generator: torch.Generator) -> dict[str, Any]:
    """One small tensor for each kind of parameter in the group."""
    kinds = {
        (param.ndim, param.dtype, name in group.get("sparse", ())): (name, param)
        for name, param in zip(group["param_names"], group["params"], strict=True)
    }
    params = []
    for _, param in kinds.values():
        shape = [min(side, LARGEST_SIDE) or LARGEST_SIDE for side in param.shape]
        values = torch.randn(shape, generator=generator) / 4
        params.append(torch.nn.Parameter(values.to(param.device, param.dtype)))
    group = group | {"params": params, "param_names": [name for name, _ in kinds.values()]}
    # At an extreme rate every trial would end alike: unmoved, or as NaN.
    return group | ({"lr": min(max(group["lr"], 1e-3), 1.0)} if "lr" in group else {})


@dataclass
class Trial:
    """A few updates on a smooth bowl."""

    spec: OptimizerSpec
    groups: Groups
    needs_graph: bool = False
    calls: list[int] = field(default_factory=list)
    """How often each update called the closure."""
    evaluated_elsewhere: bool = False

    def __post_init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        self.groups = [_stand_in(group, generator) for group in self.groups]
        self.params: list[Tensor] = [param for group in self.groups for param in group["params"]]
        self._rebuild()

    def run(
        self, gradient_first: bool = True, true_loss: bool = True, resume: bool = False
    ) -> Self:
        """With `resume`, a new optimizer takes over halfway, from the saved state."""
        with _undisturbed(self.params[0].device):
            for step in range(STEPS):
                if resume and step == STEPS // 2:
                    state = torch.load(self.saved_state(), weights_only=True)
                    weights = self._weights()
                    self._rebuild()
                    for param, saved in zip(self.params, weights, strict=True):
                        param.detach().copy_(saved)
                    self.optimizer.load_state_dict(state)
                self._update(gradient_first, true_loss)
        return self

    def ends_as(self, other: "Trial") -> bool:
        return _equal(self.params, other.params)

    def saved_state(self) -> io.BytesIO:
        file = io.BytesIO()
        torch.save(self.optimizer.state_dict(), file)
        file.seek(0)
        return file

    def _rebuild(self) -> None:
        with _undisturbed(self.params[0].device):
            self.optimizer = construct(self.spec, self.groups)

    def _weights(self) -> list[Tensor]:
        return [param.detach().clone() for param in self.params]

    def _update(self, gradient_first: bool, true_loss: bool) -> None:
        start = self._weights()
        self.calls.append(0)

        def closure() -> Tensor:
            self.calls[-1] += 1
            self.evaluated_elsewhere |= not _equal(self.params, start)
            loss = self._evaluate()
            return loss if true_loss else torch.full_like(loss, 1e-4)

        self.optimizer.zero_grad()
        if gradient_first:
            self._evaluate()
        arguments: list[Any] = [closure] * takes_closure(self.optimizer)
        self.optimizer.step(*arguments)

    @torch.enable_grad()
    def _evaluate(self) -> Tensor:
        losses = []
        for group in self.groups:
            for name, param in zip(group["param_names"], group["params"], strict=True):
                offset = (param if self.needs_graph else param.detach()) - 1
                height = (1 + offset.abs().square()).sqrt()
                losses.append((height - 1).sum().float().detach())
                grad = offset / height
                param.grad = grad.to_sparse(1) if name in group.get("sparse", ()) else grad
        return torch.stack(losses).sum()


def _equal(first: list[Tensor], second: list[Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(torch.equal(a, b) or torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs)
