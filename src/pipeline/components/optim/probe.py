"""Learns how an optimizer behaves, from a few steps on small stand-ins for the parameters."""

import io
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pipeline.components.optim import classes
from pipeline.components.optim.combined import Combined, is_schedule_free
from pipeline.components.optim.fused import Groups, unfuse_16_bit_sgd
from pipeline.components.optim.groups import parameter_groups
from pipeline.components.optim.roles import Setup
from pipeline.components.optim.specs import CustomOptimizer
from pipeline.components.optim.update import Update
from pipeline.core.errors import UserError
from pipeline.core.plugin.optimizer import OptimizerNeeds, OptimizerSpec

# Rectified optimizers stand still for their first few steps.
STEPS = 6
LARGEST_SIDE = 8


def construct(spec: OptimizerSpec, groups: Groups, setup: Setup | None = None) -> Optimizer:
    build: Any = spec.build
    copies = [group | {"params": list(group["params"])} for group in groups]
    optimizer: Any = build(copies, context=setup) if spec.uses_model else build(copies)
    if not isinstance(optimizer, Optimizer):
        raise UserError(
            f"optimizer={spec.name} built a {type(optimizer).__name__}, "
            "which is not a torch.optim.Optimizer. Use a subclass of it."
        )
    options = type(spec).model_fields
    classes.refuse_unread_keys(optimizer, [key for g in groups for key in g if key not in options])
    unfuse_16_bit_sgd(optimizer)
    if is_schedule_free(optimizer):
        optimizer.train()  # type: ignore[attr-defined]
    return optimizer


def with_decay(spec: OptimizerSpec, groups: Groups, decay: float) -> tuple[OptimizerSpec, Groups]:
    change = {"weight_decay": decay}
    return spec.model_copy(update=change), [group | change for group in groups]


def implied_settings(spec: OptimizerSpec, groups: Groups, is_legacy: bool) -> dict[str, Any]:
    """Returns the settings that the config leaves out, and without which a class would raise."""
    if not isinstance(spec, CustomOptimizer) or spec.marks_hidden_matrices or spec.uses_model:
        return {}
    candidates: list[dict[str, Any]] = [{"use_muon": True}]
    try:
        _first_run(spec, groups)
        return {}
    except Exception as error:
        if isinstance(error, ValueError | AssertionError):  # The class rejected its input.
            candidates.append({"matrices_only": True})
        # A wrapper that shares AdamW's state hides from it that a parameter is new.
        if isinstance(error, KeyError) and (slot := spec.unnamed_wrapped()):
            candidates.append({slot: "torch.optim.SGD"})
    # The user's model may have no hidden matrix, and then `matrices_only` would hide any fault.
    with _same_randomness(torch.device("cpu")):
        layers = nn.Sequential(*(nn.Linear(LARGEST_SIDE, LARGEST_SIDE) for _ in range(2)))
    setup = replace(Setup.without_data(layers, head="1"), is_legacy=is_legacy)
    # If the class runs on these layers as it is, the fault lies in the user's groups or model.
    for settings in candidates if is_legacy else [{}, *candidates]:
        changed = spec.model_copy(update=settings | {"groups": []})
        with suppress(Exception):
            _first_run(changed, parameter_groups(changed, layers, setup))
            return settings
    # The class fails for another reason too, which the missing flag must not hide.
    reads_flag = any("use_muon" in classes.words_of(target) for target in spec.targets)
    return {"use_muon": True} if reads_flag else {}


def _first_run(spec: OptimizerSpec, groups: Groups) -> "Probe":
    """Runs a probe with plain gradients, or with their graph if it fails without that."""
    try:
        return Probe(spec, groups).run()
    except Exception:
        with suppress(Exception):
            return Probe(spec, groups, gradient_graph=True).run()
        raise


def names_decay(target: Any) -> bool:
    """Returns whether a class takes `weight_decay` as an argument, or reads it from its groups."""
    return "weight_decay" in classes.arguments_of(target) | classes.words_of(target)


def _takes_decay(spec: OptimizerSpec, groups: Groups) -> bool:
    if isinstance(spec, CustomOptimizer):
        if any("weight_decay" in classes.arguments_of(each) for each in spec.targets):
            return True
    elif "weight_decay" in classes.words_of(type(spec).build):
        return True
    optimizer = Probe(spec, groups).optimizer
    if isinstance(optimizer, Combined):  # AdamW takes decay, but the question is about the class.
        optimizer = optimizer.parts[-1]
    # A plugin may pass bare parameters, and so drop the groups' decay.
    has_decay = any(group.get("weight_decay", True) for group in optimizer.param_groups)
    return has_decay and any(names_decay(type(each)) for each in classes.with_wrapped(optimizer))


def observe(spec: OptimizerSpec, groups: Groups, is_legacy: bool = False) -> OptimizerNeeds:
    """An optimizer that takes `weight_decay` applies it. A probe can only add to those that do."""

    def settings(decay: float) -> tuple[OptimizerSpec, Groups]:
        return with_decay(spec, groups, decay) if decayed else (spec, groups)

    def matches(**how: Any) -> bool:
        try:
            return Probe(*settings(0.0), plain.gradient_graph).run(**how).ends_as(plain)
        except Exception:
            return False

    def in_32_bits(decay: float, rate: dict[str, float]) -> Probe:
        """In 16 bits a small decay is lost to rounding."""
        changed, own = settings(decay)
        return Probe(changed, [g | rate for g in own], plain.gradient_graph, widen=True).run()

    def shows_decay() -> bool:
        if not in_32_bits(0.5, {}).ends_as(in_32_bits(0.0, {})):
            return True
        # One that finds its own rate starts with tiny steps, which a low `lr` shrinks to nothing.
        with suppress(Exception):
            return not in_32_bits(0.5, {"lr": 1.0}).ends_as(in_32_bits(0.0, {"lr": 1.0}))
        return False

    decayed = any(group.get("weight_decay") for group in groups)
    plain = _first_run(*settings(0.0))
    if hasattr(plain.optimizer, "backward") and plain.ends_as(Probe(spec, groups)):
        raise UserError(
            f"{type(plain.optimizer).__name__} moves no weight unless it runs the backward pass "
            "itself. Choose another class, or call it from your own LightningModule."
        )
    repeats = plain.evaluated_elsewhere or max(plain.calls) > 1
    return OptimizerNeeds(
        gradient_first=min(plain.calls) == 0 or (repeats and not matches(gradient_first=False)),
        repeats_closure=repeats,
        # The second comparison rules out an optimizer that is not deterministic.
        reads_loss=not matches(true_loss=False) and matches(),
        gradient_graph=plain.gradient_graph,
        applies_decay=not decayed
        or (not is_legacy and _takes_decay(spec, groups))
        or shows_decay(),
    )


def ignores_closure(spec: OptimizerSpec, groups: Groups) -> bool:
    """Returns whether `step` never calls the closure, and so needs its gradients beforehand."""
    try:
        return not any(Probe(spec, groups).run(gradient_first=False).calls)
    except Exception:
        return False


@contextmanager
def _same_randomness(device: torch.device) -> Iterator[None]:
    """Restores the random state afterwards, so that each probe and training draw the same."""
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


def _stand_in(group: dict[str, Any], generator: torch.Generator, widen: bool) -> dict[str, Any]:
    """Returns the group with one small tensor for each kind of parameter in it."""
    kinds = {
        (param.ndim, param.dtype, name in group.get("sparse", ())): (name, param)
        for name, param in zip(group["param_names"], group["params"], strict=True)
    }
    params = []
    for _, param in kinds.values():
        shape = [min(side, LARGEST_SIDE) or LARGEST_SIDE for side in param.shape]
        values = torch.randn(shape, generator=generator) / 4
        dtype = torch.promote_types(param.dtype, torch.float32) if widen else param.dtype
        params.append(nn.Parameter(values.to(param.device, dtype)))
    group = group | {"params": params, "param_names": [name for name, _ in kinds.values()]}
    # At an extreme rate every probe would end alike: unmoved, or as NaN.
    return group | ({"lr": min(max(group["lr"], 1e-3), 1.0)} if "lr" in group else {})


@dataclass
class Probe:
    """A few steps on a smooth convex loss."""

    spec: OptimizerSpec
    groups: Groups
    gradient_graph: bool = False
    widen: bool = False
    calls: list[int] = field(default_factory=list)
    """How often each update called the closure."""
    evaluated_elsewhere: bool = False

    def __post_init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        self.groups = [_stand_in(group, generator, self.widen) for group in self.groups]
        self.params: list[Tensor] = [param for group in self.groups for param in group["params"]]
        self._rebuild()

    def run(
        self, gradient_first: bool = True, true_loss: bool = True, resume: bool = False
    ) -> Self:
        """With `resume`, a new optimizer takes over halfway, from the saved state."""
        with _same_randomness(self.params[0].device):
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

    def ends_as(self, other: "Probe") -> bool:
        return _equal(self.params, other.params)

    def saved_state(self) -> io.BytesIO:
        file = io.BytesIO()
        torch.save(self.optimizer.state_dict(), file)
        file.seek(0)
        return file

    def _rebuild(self) -> None:
        with _same_randomness(self.params[0].device):
            self.optimizer = construct(self.spec, self.groups)

    def _weights(self) -> list[Tensor]:
        return [param.detach().clone() for param in self.params]

    def _update(self, gradient_first: bool, true_loss: bool) -> None:
        start = self._weights()
        self.calls.append(-1 if gradient_first else 0)  # The step's own first call is not counted.

        def closure() -> Tensor:
            self.calls[-1] += 1
            self.evaluated_elsewhere |= not _equal(self.params, start)
            loss = self._evaluate()
            return loss if true_loss else torch.full_like(loss, 1e-4)

        self.optimizer.zero_grad()
        Update(self.optimizer, OptimizerNeeds(gradient_first=gradient_first)).apply(closure)

    def _evaluate(self) -> Tensor:
        losses = []
        for group in self.groups:
            for name, param in zip(group["param_names"], group["params"], strict=True):
                offset = (param if self.gradient_graph else param.detach()) - 1
                height = (1 + offset.abs().square()).sqrt()
                losses.append((height - 1).sum().float().detach())
                grad = offset / height
                param.grad = grad.to_sparse(1) if name in group.get("sparse", ()) else grad
        return torch.stack(losses).sum()


def _equal(first: list[Tensor], second: list[Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(torch.equal(a, b) or torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs)
