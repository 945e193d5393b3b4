"""Learns how an optimizer must be stepped, from a few steps on small stand-ins for its parameters.

`Update` holds the optimizer to the result in every step, so a wrong answer ends in an error.
"""

import io
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.optim import classes
from pipeline.components.optim.combined import Combined, is_schedule_free
from pipeline.components.optim.fused import Groups, unfuse_16_bit_sgd
from pipeline.components.optim.groups import parameter_groups
from pipeline.components.optim.roles import Setup
from pipeline.components.optim.specs import CustomOptimizer
from pipeline.components.optim.update import Update, WithheldLoss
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


@dataclass
class Probe:
    """Takes a few steps on a smooth convex loss as soon as it is made. `error` holds a failure."""

    spec: OptimizerSpec
    groups: Groups
    steps: int = STEPS
    gradient_graph: bool = False
    gradient_first: bool = True
    false_loss: Tensor | None = None
    """What the closure returns in place of the loss."""
    in_32_bits: bool = False
    resumes: bool = False
    """A new optimizer takes over halfway, from the saved state."""

    def __post_init__(self) -> None:
        self.error: Exception | None = None
        self.calls: list[int] = []  # How often each `step` called the closure.
        self.evaluates_elsewhere = False
        with isolated_randomness(0), warnings.catch_warnings(action="ignore"):
            self._stand_ins = [self._stand_in(group) for group in self.groups]
            self.params: list[Tensor] = [p for group in self._stand_ins for p in group["params"]]
            try:
                self.optimizer = construct(self.spec, self._stand_ins)
                for step in range(self.steps):
                    if self.resumes and step == self.steps // 2:
                        self._resume()
                    self._update()
            except UserError:
                raise
            except Exception as error:  # Another author's class may fail in any way.
                self.error = error

    def ends_as(self, other: "Probe") -> bool:
        return all(map(are_identical, self.params, other.params))

    def saved_state(self) -> io.BytesIO:
        file = io.BytesIO()
        torch.save(self.optimizer.state_dict(), file)
        file.seek(0)
        return file

    def _stand_in(self, group: dict[str, Any]) -> dict[str, Any]:
        """Returns the group with one small tensor for each kind of parameter in it."""
        kinds = {
            (param.ndim, param.dtype, name in group.get("sparse", ())): (name, param)
            for name, param in zip(group["param_names"], group["params"], strict=True)
        }
        params = []
        for _, param in kinds.values():
            shape = [min(side, LARGEST_SIDE) or LARGEST_SIDE for side in param.shape]
            wide = torch.promote_types(param.dtype, torch.float32)
            values = torch.randn(shape).to(param.device, wide if self.in_32_bits else param.dtype)
            params.append(nn.Parameter(values / 4))
        group = group | {"params": params, "param_names": [name for name, _ in kinds.values()]}
        # At an extreme rate every probe would end alike: unmoved, or as NaN.
        return group | ({"lr": min(max(group["lr"], 1e-3), 1.0)} if "lr" in group else {})

    def _resume(self) -> None:
        state = torch.load(self.saved_state(), weights_only=True)
        weights = [param.detach().clone() for param in self.params]
        with isolated_randomness(0):
            self.optimizer = construct(self.spec, self._stand_ins)
        for param, saved in zip(self.params, weights, strict=True):
            param.detach().copy_(saved)
        self.optimizer.load_state_dict(state)

    def _update(self) -> None:
        start = [param.detach().clone() for param in self.params]
        self.calls.append(-1 if self.gradient_first else 0)  # Our own first call is not counted.

        def closure() -> Tensor:
            self.calls[-1] += 1
            self.evaluates_elsewhere |= not all(map(are_identical, self.params, start))
            loss = self._set_gradients()
            return loss if self.false_loss is None else self.false_loss

        self.optimizer.zero_grad()
        Update(self.optimizer, OptimizerNeeds(gradient_first=self.gradient_first)).apply(closure)

    def _set_gradients(self) -> Tensor:
        losses = []
        for group in self._stand_ins:
            for name, param in zip(group["param_names"], group["params"], strict=True):
                offset = (param if self.gradient_graph else param.detach()) - 1
                height = (1 + offset.abs().square()).sqrt()
                losses.append((height - 1).sum().float().detach())
                grad = offset / height
                param.grad = grad.to_sparse(1) if name in group.get("sparse", ()) else grad
        return torch.stack(losses).sum()


def are_identical(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)


def first_probe(spec: OptimizerSpec, groups: Groups) -> Probe:
    """Returns a probe with plain gradients, or with their graph if only that works."""
    plain = Probe(spec, groups)
    retried = replace(plain, gradient_graph=True) if plain.error else plain
    return plain if retried.error else retried


def observe(probe: Probe, is_legacy: bool = False) -> OptimizerNeeds:
    """Returns the needs of an optimizer whose first probe has worked."""
    repeats = probe.evaluates_elsewhere or max(probe.calls) > 1
    uses_gradient = repeats and not replace(probe, gradient_first=False).ends_as(probe)
    has_decay = any(group.get("weight_decay") for group in probe.groups)
    # Runs of earlier releases went by the probe alone, and must go on as they began.
    takes_decay = not is_legacy and _takes_decay(probe.spec, probe.optimizer)
    return OptimizerNeeds(
        gradient_first=min(probe.calls) == 0 or uses_gradient,
        repeats_closure=repeats,
        reads_loss=_reads_loss(probe, is_legacy),
        gradient_graph=probe.gradient_graph,
        applies_decay=not has_decay or takes_decay or _shows_decay(probe),
    )


def _reads_loss(probe: Probe, is_legacy: bool) -> bool:
    """Any use of the loss counts. An earlier release's run counts only one that moves weights."""
    if replace(probe, false_loss=WithheldLoss()).error is None:
        return False
    if not is_legacy:
        return True
    misled = replace(probe, false_loss=torch.tensor(1e-4))
    is_deterministic = replace(probe).ends_as(probe)
    return is_deterministic and not misled.ends_as(probe)


def _takes_decay(spec: OptimizerSpec, optimizer: Optimizer) -> bool:
    if isinstance(spec, CustomOptimizer):
        if any("weight_decay" in classes.arguments_of(each) for each in spec.targets):
            return True
    elif "weight_decay" in classes.words_of(type(spec).build):
        return True
    if isinstance(optimizer, Combined):  # AdamW takes decay, but the question is about the class.
        optimizer = optimizer.parts[-1]
    # A plugin may pass bare parameters, and so drop the groups' decay.
    has_decay = any(group.get("weight_decay", True) for group in optimizer.param_groups)
    kinds = map(type, classes.with_wrapped(optimizer))
    return has_decay and any(map(classes.names_decay, kinds))


def _shows_decay(probe: Probe) -> bool:
    """Returns whether decay changes the steps. In 16 bits it would be lost to rounding."""
    # An optimizer that finds its own rate starts with tiny steps, which a low `lr` makes nothing.
    for groups in (probe.groups, [group | {"lr": 1.0} for group in probe.groups]):
        decayed, undecayed = (
            Probe(*settings, gradient_graph=probe.gradient_graph, in_32_bits=True)
            for settings in (with_decay(probe.spec, groups, decay) for decay in (0.5, 0.0))
        )
        if not decayed.ends_as(undecayed):
            return True
    return False


def implied_settings(spec: CustomOptimizer, groups: Groups, is_legacy: bool) -> dict[str, Any]:
    """Returns the settings that the config leaves out, and without which a class would raise."""
    if spec.marks_hidden_matrices or spec.uses_model:
        return {}
    error = first_probe(spec, groups).error
    if error is None:
        return {}
    candidates: list[dict[str, Any]] = [{"use_muon": True}]
    if isinstance(error, ValueError | AssertionError):  # The class rejected its input.
        candidates.append({"matrices_only": True})
    slot = spec.unnamed_wrapped()
    # A wrapper that shares AdamW's state hides from it that a parameter is new.
    if slot and isinstance(error, KeyError):
        candidates.append({slot: "torch.optim.SGD"})
    # The user's model may have no hidden matrix, and then `matrices_only` would hide any fault.
    with isolated_randomness(0):
        layers = nn.Sequential(*(nn.Linear(LARGEST_SIDE, LARGEST_SIDE) for _ in range(2)))
    setup = replace(Setup.without_data(layers, head="1"), is_legacy=is_legacy)
    # If the class runs on these layers as it is, the fault lies in the user's groups or model.
    for settings in candidates if is_legacy else [{}, *candidates]:
        changed = spec.model_copy(update=settings | {"groups": []})
        if not first_probe(changed, parameter_groups(changed, layers, setup)).error:
            return settings
    # The class fails for another reason too, which the missing flag must not hide.
    reads_flag = any("use_muon" in classes.words_of(target) for target in spec.targets)
    return {"use_muon": True} if reads_flag else {}
