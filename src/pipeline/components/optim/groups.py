"""Sorts a model's parameters into groups, and lets two optimizers share those groups."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pipeline.components.optim.fused import Groups
from pipeline.core.compat.torch import Convolution
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.optimizer import OptimizerSpec, ParameterGroup

# What compiling, sharding and activation checkpointing put into parameter names.
_WRAPPERS = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


def freeze(spec: OptimizerSpec, model: nn.Module) -> None:
    for param, index in _assign(spec, _names(model)).items():
        if spec.groups[index].freeze:
            param.requires_grad_(False)


def parameter_groups(spec: OptimizerSpec, model: nn.Module) -> list[dict[str, Any]]:
    """Returns a group of unmatched parameters, then one for each pattern, without frozen ones."""
    names = _names(model)
    assigned = _assign(spec, names)
    hidden = _hidden_matrices(model) if spec.marks_hidden_matrices else set()
    sparse = {m.weight for m in model.modules() if isinstance(m, _EMBEDDINGS) and m.sparse}
    members: dict[tuple[int, bool], list[Tensor]] = {}
    for param in names:
        index = assigned.get(param, -1)
        if param.requires_grad and not (index >= 0 and spec.groups[index].freeze):
            members.setdefault((index, param not in hidden), []).append(param)
    if not members:
        cause = "optimizer.groups freezes them all" if assigned else "the model has none"
        raise UserError(f"There are no parameters to train: {cause}.")

    groups = []
    for (index, not_hidden), params in sorted(members.items()):
        group: dict[str, Any] = {"params": params, "param_names": [names[p][0] for p in params]}
        sources: list[OptimizerSpec | ParameterGroup] = [spec]
        sources += [spec.groups[index]] if index >= 0 else []
        for source in sources:
            group |= source.model_dump(include={"lr", "weight_decay"}, exclude_none=True)
        if spec.marks_hidden_matrices:
            group["use_muon"] = not not_hidden
        if in_sparse := [names[param][0] for param in params if param in sparse]:
            group["sparse"] = in_sparse
        groups.append(group)
    return groups


def _names(model: nn.Module) -> dict[Tensor, list[str]]:
    """Returns all names of each parameter. A tied one has several, and any may match."""
    names: dict[Tensor, list[str]] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        names.setdefault(param, []).append(_WRAPPERS.sub("", name))
    return names


def _assign(spec: OptimizerSpec, names: dict[Tensor, list[str]]) -> dict[Tensor, int]:
    assigned: dict[Tensor, int] = {}
    for index, group in enumerate(spec.groups):
        matched = [
            param
            for param, aliases in names.items()
            if any(fnmatchcase(name, group.pattern + end) for name in aliases for end in ("", ".*"))
        ]
        problem = f"optimizer.groups.{index}.pattern: '{group.pattern}' matches"
        if not matched:
            hint = suggest(group.pattern, [name for aliases in names.values() for name in aliases])
            raise UserError(f"{problem} no parameter. {hint} Write * for any text, as in *.bias.")
        if all(param in assigned for param in matched):
            raise UserError(
                f"{problem} only parameters that an earlier group took. Put it before that group."
            )
        assigned = dict.fromkeys(matched, index) | assigned
    return assigned


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Returns the weight matrices, except those of embeddings and of the last layer defined."""
    layers = [m for m in model.modules() if isinstance(m, (nn.Linear, Convolution))]
    outer = [m for m in model.modules() if isinstance(m, _EMBEDDINGS)] + layers[-1:]
    excluded = {param for module in outer for param in module.parameters()}
    return {
        param
        for name, param in model.named_parameters()
        if param.ndim == 2 and "weight" in name.rpartition(".")[2] and param not in excluded
    }


Builder = Callable[[Groups], Optimizer]


class Paired(Optimizer):
    """One optimizer for the hidden matrices, and another for the other parameters."""

    def __init__(self, params: Groups, for_matrices: Builder, for_others: Builder) -> None:
        groups = [part for group in params for part in _marked(group)]
        # Each part writes its own settings into its groups.
        self.parts = {
            hidden: build(own)
            for hidden, build in ((True, for_matrices), (False, for_others))
            if (own := [group for group in groups if group["use_muon"] == hidden])
        }
        super().__init__(groups, {})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for hidden, part in self.parts.items():
            # Loading a checkpoint replaces both of these.
            part.state = self.state
            part.param_groups = [g for g in self.param_groups if g["use_muon"] == hidden]
            part.step()
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"parts": self.parts}


def _marked(group: dict[str, Any]) -> Groups:
    """Splits a group by `use_muon`. If it has no such mark, every matrix counts as hidden."""
    if "use_muon" in group:
        return [group]
    settings = {key: value for key, value in group.items() if key != "param_names"}
    return [
        settings | {"params": params, "use_muon": hidden}
        for hidden in (True, False)
        if (params := [param for param in group["params"] if (param.ndim == 2) == hidden])
    ]


class Adopted(Optimizer):
    """Wraps an object that has an optimizer's methods, so that it is a torch Optimizer."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.defaults = inner, {}
        for name in ("step", "zero_grad", "state_dict", "load_state_dict"):
            setattr(self, name, getattr(inner, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)
