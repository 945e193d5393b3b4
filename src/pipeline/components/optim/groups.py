"""Sorts a model's parameters into groups, and the groups among their optimizers."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from pipeline.components.optim.fused import Groups
from pipeline.components.optim.roles import EMBEDDINGS, Setup, matching, parameter_names
from pipeline.core.compat.torch import Convolution
from pipeline.core.config.validate import parse
from pipeline.core.errors import UserError
from pipeline.core.plugin.custom import Custom
from pipeline.core.plugin.optimizer import OptimizerSpec, ParameterGroup
from pipeline.core.plugin.registry import discover

_RATE_AND_DECAY = {"lr", "weight_decay"}
_UNMATCHED = -1


class Part(NamedTuple):
    """One optimizer of a run, and its groups."""

    spec: OptimizerSpec
    groups: Groups


def freeze(spec: OptimizerSpec, setup: Setup) -> None:
    for param, index in _assign(spec, setup).items():
        if spec.groups[index].freeze:
            param.requires_grad_(False)


def parameter_groups(spec: OptimizerSpec, model: nn.Module, setup: Setup | None = None) -> Groups:
    """Returns the groups of a spec that gives no group another optimizer."""
    setup = setup or Setup.without_data(model, spec.head)
    (part,) = divide(spec, setup)
    return with_marks(spec, part.groups, setup)


def divide(spec: OptimizerSpec, setup: Setup) -> list[Part]:
    """Returns the spec's own part, if it has parameters, and then those of other optimizers.

    The unmatched parameters are the first group. Frozen parameters are in none.
    """
    names, assigned = parameter_names(setup.model), _assign(spec, setup)
    members: dict[int, list[Tensor]] = {}
    for param in names:
        index = assigned.get(param, _UNMATCHED)
        if param.requires_grad and (index == _UNMATCHED or not spec.groups[index].freeze):
            members.setdefault(index, []).append(param)
    if not members:
        cause = "optimizer.groups freezes them all" if assigned else "the model has none"
        raise UserError(f"There are no parameters to train: {cause}.")

    sparse = {m.weight for m in setup.model.modules() if isinstance(m, EMBEDDINGS) and m.sparse}
    parts = [Part(spec, [])]
    for index, params in sorted(members.items()):
        owner = spec
        settings: dict[str, Any] = {}
        if index != _UNMATCHED:
            owner, settings = _owner_and_settings(spec, index)
        group: dict[str, Any] = {"params": params, "param_names": [names[p][0] for p in params]}
        inherited = owner.model_dump(include=_RATE_AND_DECAY - set(settings), exclude_none=True)
        group |= inherited | settings
        if not isinstance(owner, Custom):
            if "lr_scale" in group:
                group["lr"] *= group.pop("lr_scale")
        elif not setup.is_legacy:
            # The class may take these as arguments, and treat some groups in its own way.
            group["inherited"] = list(inherited)
        if any(param in sparse for param in params):
            group["sparse"] = [names[param][0] for param in params if param in sparse]
        if owner is spec:
            parts[0].groups.append(group)
        else:
            parts.append(Part(owner, [group]))
    return [part for part in parts if part.groups]


def _owner_and_settings(spec: OptimizerSpec, index: int) -> tuple[OptimizerSpec, dict[str, Any]]:
    """Returns the spec that steps a group, and the settings that go into the group itself."""
    group, key = spec.groups[index], f"optimizer.groups.{index}"
    settings = group.model_dump(include={*_RATE_AND_DECAY, "lr_scale"}, exclude_none=True)
    keys = dict(group.model_extra or {})
    if group.optimizer is not None:
        kind, values = _named_spec(group, key)
        scale = {"lr_scale": settings.pop("lr_scale")} if "lr_scale" in settings else {}
        return parse(kind, values | keys | settings, key), scale
    options = {name: value for name, value in keys.items() if name in type(spec).model_fields}
    if isinstance(spec, Custom) or not options:
        return spec, settings | keys
    # A plugin may read an option from its spec alone, so the group gets a spec of its own.
    owner = parse(type(spec), spec.model_dump() | options | {"groups": []}, key)
    return owner, settings | keys | {name: getattr(owner, name) for name in options}


def _named_spec(group: ParameterGroup, key: str) -> tuple[Any, dict[str, Any]]:
    chosen = group.optimizer
    if isinstance(chosen, str):
        chosen = {"_target_" if "." in chosen else "name": chosen}
    values = {"name": "custom", **(chosen or {})}
    kind: Any = discover().find("optimizer", values["name"]).spec
    if kind.from_model:
        raise UserError(f"{key}.optimizer: {values['name']} cannot train a group.")
    return kind, values


def _assign(spec: OptimizerSpec, setup: Setup) -> dict[Tensor, int]:
    """Returns the index of the first group that selects each parameter."""
    names = parameter_names(setup.model)
    assigned: dict[Tensor, int] = {}
    for index, group in enumerate(spec.groups):
        key = f"optimizer.groups.{index}"
        matched = matching(group.pattern or "*", names, f"{key}.pattern")
        if group.role:
            matched = [param for param in matched if setup.roles.has(names[param][0], group.role)]
        if not matched:
            among = f"that '{group.pattern}' matches" if group.pattern else "of this model"
            raise UserError(f"{key}.role: no parameter {among} has the role {group.role}.")
        if all(param in assigned for param in matched):
            raise UserError(
                f"{key}: '{group.pattern or group.role}' matches only parameters that an earlier "
                "group took. Put it before that group."
            )
        assigned = dict.fromkeys(matched, index) | assigned
    return assigned


def with_marks(spec: OptimizerSpec, groups: Groups, setup: Setup) -> Groups:
    """Splits each group by `use_muon`, if the spec asks for that. The hidden matrices are first."""
    if not spec.marks_hidden_matrices:
        return groups
    hidden = _legacy_hidden(setup.model) if setup.is_legacy else _hidden(spec, groups, setup)
    marked = []
    for group in groups:
        if "use_muon" in group:  # The user has said so.
            marked.append(group)
            continue
        for is_hidden in (True, False):
            members = {
                name: param
                for name, param in zip(group["param_names"], group["params"], strict=True)
                if (param in hidden) == is_hidden
            }
            half = group | {"params": list(members.values()), "param_names": list(members)}
            sparse = [name for name in half.pop("sparse", ()) if name in members]
            if members:
                marked.append(
                    half | {"use_muon": is_hidden} | ({"sparse": sparse} if sparse else {})
                )
    return marked


def _hidden(spec: OptimizerSpec, groups: Groups, setup: Setup) -> set[Tensor]:
    # Classes that ask for `use_muon` flatten convolutions' filters. torch's Muon refuses them.
    takes_filters = getattr(spec, "use_muon", False) and not getattr(spec, "matrices_only", False)
    return {
        param
        for group in groups
        for name, param in zip(group["param_names"], group["params"], strict=True)
        if setup.roles[name] == "hidden" and (param.ndim == 2 or takes_filters)
    }


def _legacy_hidden(model: nn.Module) -> set[Tensor]:
    """Returns the weight matrices, except those of embeddings and of the last layer defined."""
    layers = [m for m in model.modules() if isinstance(m, (nn.Linear, Convolution))]
    outer = [m for m in model.modules() if isinstance(m, EMBEDDINGS)] + layers[-1:]
    excluded = {param for module in outer for param in module.parameters()}
    return {
        param
        for name, param in model.named_parameters()
        if param.ndim == 2 and "weight" in name.rpartition(".")[2] and param not in excluded
    }
