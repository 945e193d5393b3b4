"""Chooses how a trial's gradients are computed: batched by hand, batched by vmap, or alone.

A stack runs one model's Python code for all its trials. So a forward pass on a copy of the model
first looks for anything that would leak between them.
"""

import copy
import hashlib
import pickle
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipeline.components.data.randomness import isolated_randomness
from pipeline.components.data.splits import IndexedSplit
from pipeline.components.models.loss import build_loss
from pipeline.components.models.specs import MLP, Linear
from pipeline.components.optim.groups import freeze
from pipeline.components.optim.refusals import needs_of, parts_of
from pipeline.components.optim.roles import Setup
from pipeline.components.trainers.stacked.gradients import (
    Batches,
    Gradients,
    Models,
    Tensors,
    TrialDropout,
    dense_gradients,
    dropout_arguments,
    vmapped_gradients,
)
from pipeline.core.compat.torch import has_gradient_hooks, tree_leaves, write_counts
from pipeline.core.console import warn
from pipeline.core.plugin.config import Config
from pipeline.core.plugin.data import Batch, Data, Plan

_SLOWER_BATCHED = ("conv", "attention")
MOST_MULTIPLICATIONS = 12_000_000
"""Above this many in one trial's forward pass, batching is no faster on a CPU."""
_DENSE_LAYERS = (nn.Linear, nn.ReLU, nn.Dropout, nn.Flatten, nn.Sequential, nn.ModuleList)
_TOO_LARGE = "the model is too large to gain from batching on a CPU"
_BYPASSED = "the model reaches a parameter or a buffer through a plain list, dict or the like"


@dataclass(frozen=True)
class GradientMethod:
    gradients: Gradients | None = None
    dropout_rates: Sequence[float] = ()
    attributes: str = ""
    """A digest of the model's plain attributes, in which all trials of a stack must agree."""
    writes_weights: bool = False
    """Whether the forward pass changes a parameter in place, as a constraint does."""
    why_alone: str = ""
    """Why there are no batched `gradients`."""


def choose_method(
    config: Config, data: Data, model: nn.Module, batched: bool | None, resumed: bool = False
) -> GradientMethod:
    setup = Setup.of(config, model, data.schema, data.sample)
    freeze(config.optimizer, setup)
    if batched is False:
        return GradientMethod(why_alone="trainer.batched=false")
    checks_speed = not batched and config.trainer.device_type() == "cpu"
    reason = _why_not_batchable(config, data, setup)
    found = reason or _try_batching(config, data, model, checks_speed, resumed)
    return GradientMethod(why_alone=found) if isinstance(found, str) else found


def _try_batching(
    config: Config, data: Data, model: nn.Module, checks_speed: bool, resumed: bool
) -> GradientMethod | str:
    """Runs a copy of the model on one batch. Returns how to batch it, or why not to."""
    # This early check avoids copying a large model below.
    if checks_speed and sum(p.numel() for p in model.parameters()) > MOST_MULTIPLICATIONS:
        return _TOO_LARGE
    batch = next(data.splits["train"].batches(Plan(config.data.batch_size, training=True)))
    try:
        with isolated_randomness(0):
            template = copy.deepcopy(model).cpu()
            before, writes = _python_state(template), write_counts(template)
            with _CallRecorder() as calls:
                template(batch.inputs.cpu())
            writes_weights = write_counts(template) != writes
            if _python_state(template) != before:
                return "the model keeps or draws values outside its tensors"
            if checks_speed and calls.is_slower_batched:
                return "convolutions and attention are slower batched on a CPU"
            if checks_speed and calls.multiplications > MOST_MULTIPLICATIONS:
                return _TOO_LARGE
            if _is_dense(config, model):
                return GradientMethod(dense_gradients, calls.dropout_rates)
            random_state = torch.get_rng_state()
            bypassed = _bypasses_vmap(config, data, template, batch, calls.dropout_rates)
            if not torch.equal(torch.get_rng_state(), random_state):
                return "the model draws random numbers other than for dropout"
    except Exception as error:  # The user's code may raise anything; the plain loop shows it.
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        return f"torch.vmap cannot batch the model or its loss ({cause})"
    if bypassed or calls.hooks_a_gradient or has_gradient_hooks(model):
        reason = _BYPASSED if bypassed else "the model has hooks on its gradients"
        if not resumed:
            return reason
        warn(f"This run goes on batched, as it began, which is wrong since {reason}. Rerun it.")
    attributes = _attributes(model, calls.dropout_rates)
    return GradientMethod(vmapped_gradients, calls.dropout_rates, attributes, writes_weights)


def trained_parameters(model: nn.Module) -> Tensors:
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def untrained_tensors(model: nn.Module) -> Tensors:
    frozen = {name: param for name, param in model.named_parameters() if not param.requires_grad}
    return frozen | dict(model.named_buffers())


def _why_not_batchable(config: Config, data: Data, setup: Setup) -> str:
    if data.schema.named_inputs:
        return "the batches hold named inputs"
    if not isinstance(data.splits["train"], IndexedSplit):
        return "the data comes from a stream or from your own loader"
    if any(param.dtype != torch.float32 for param in trained_parameters(setup.model).values()):
        return "the model's weights are not all float32"
    for spec, groups in parts_of(config.optimizer, setup):
        if any("sparse" in group for group in groups):
            return "the model has sparse gradients"
        if spec.has_after_update:
            return f"optimizer={spec.name} has an `after_update`, which may run the model"
        needs = needs_of(spec, groups, setup.is_legacy)
        if not needs or needs.repeats_closure or needs.reads_loss or needs.gradient_graph:
            return f"optimizer={spec.name} needs more than one gradient for an update"
    return ""


def _is_dense(config: Config, model: nn.Module) -> bool:
    return (
        type(config.model) in (MLP, Linear)
        and config.model.loss is None
        and all(isinstance(layer, _DENSE_LAYERS) for layer in model.modules())
        and not untrained_tensors(model)
    )


def _bypasses_vmap(
    config: Config, data: Data, model: nn.Module, batch: Batch, rates: Sequence[float]
) -> bool:
    """Runs the model under vmap. Returns whether it used its own tensors instead of the given."""
    params, untrained = (
        {name: tensor.detach()[None] for name, tensor in tensors.items()}
        for tensors in (trained_parameters(model), untrained_tensors(model))
    )
    grads = {name: torch.empty_like(param) for name, param in params.items()}
    dropout = TrialDropout(rates, 0, torch.device("cpu"))
    weights = None if batch.weights is None else batch.weights.cpu()[None]
    loss = build_loss(config.model, data.schema)
    models = Models(model, loss, params, grads, untrained, [dropout])
    inputs, targets = batch.inputs.cpu()[None], batch.targets.cpu()[None]
    calls = _CallRecorder([*model.parameters(), *model.buffers()])
    with calls:
        vmapped_gradients(models, Batches(inputs, targets, weights, [batch.weight], False))
    return calls.uses_watched


def _attributes(model: nn.Module, dropout_rates: Sequence[float]) -> str:
    """Returns a digest of the values that the model holds outside its parameters and buffers."""
    digest, rates = hashlib.sha256(), {0, *dropout_rates}
    for layer in model.modules():
        for value in () if isinstance(layer, nn.Dropout) else vars(layer).values():
            if isinstance(value, Tensor | np.ndarray):
                digest.update(repr(value.tolist()).encode())
            elif isinstance(value, list | tuple | str) or (
                isinstance(value, int | float) and value not in rates
            ):
                digest.update(repr(value).encode())
    return digest.hexdigest()


def _python_state(model: nn.Module) -> list[object]:
    """Returns the state outside the model's tensors that a forward pass might change."""
    state: list[object] = [random.getstate(), pickle.dumps(np.random.get_state())]
    state += map(id, model.buffers())
    for layer in model.modules():
        for name, value in vars(layer).items():
            if isinstance(value, Tensor):
                state.append((name, id(value), value.detach().sum().item()))
            elif isinstance(value, torch.Generator):
                state.append((name, value.get_state().tolist()))
            elif isinstance(value, np.random.Generator):
                state.append((name, value.bit_generator.state))
            elif isinstance(value, int | float | str):
                state.append((name, value))
            else:
                state.append((name, len(value) if isinstance(value, list | dict) else id(value)))
    return state


class _CallRecorder(TorchFunctionMode):
    """Records what a forward pass calls, and whether it computes from the `watched` tensors."""

    def __init__(self, watched: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self._watched, self.uses_watched = set(map(id, watched)), False
        self.dropout_rates: list[float] = []
        self.multiplications = 0
        self.is_slower_batched = False
        self.hooks_a_gradient = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if func is functional.dropout:
            self.dropout_rates.append(dropout_arguments(*args, **(kwargs or {}))[1])
        elif name in ("linear", "matmul", "mm", "bmm") and args:
            self.multiplications += result.numel() * args[0].shape[-1]
        self.hooks_a_gradient |= name == "register_hook"
        self.is_slower_batched |= any(word in name for word in _SLOWER_BATCHED)
        if self._watched and any(isinstance(value, Tensor) for value in tree_leaves(result)):
            self.uses_watched |= not self._watched.isdisjoint(map(id, tree_leaves((args, kwargs))))
        return result
