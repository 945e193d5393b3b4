"""Lets several optimizers act as one, and describes the groups that an optimizer holds."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pipeline.components.optim.fused import Groups
from pipeline.components.optim.roles import parameter_names

Builder = Callable[[Groups], Optimizer]
PRINTED_GROUPS = 8
PRINTED_NAMES = 3
# A description leaves these out, since they are bookkeeping and not settings.
_NOT_SETTINGS = {
    *("params", "param_names", "sparse", "initial_lr", "configured_lr", "updates"),
    *("name", "groups", "head", "is_decay_decoupled"),
}


def is_schedule_free(optimizer: Optimizer) -> bool:
    return all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))


class Combined(Optimizer):
    """Steps each of its parts on the same gradients. Its groups and its state are theirs."""

    def __init__(self, parts: Sequence[Optimizer], groups: Groups) -> None:
        """The parts' groups are listed in the order that their parameters have in `groups`."""
        self.parts: Sequence[Optimizer] = ()
        super().__init__([{"params": []}], {})
        self.parts = parts
        params = (param for group in groups for param in group["params"])
        self.places = {param: place for place, param in enumerate(params)}
        self._gather()
        if any(map(is_schedule_free, parts)):
            self.train = functools.partial(self._switch, "train")
            self.eval = functools.partial(self._switch, "eval")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for part in self.parts:
            first = next(iter(inspect.signature(part.step).parameters.values()), None)
            if first and first.kind is first.POSITIONAL_OR_KEYWORD and first.default is first.empty:
                part.step(lambda: loss)  # type: ignore[arg-type, return-value]
            else:
                part.step()
        self._gather()
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.parts:
            for group in self.parts[0].param_groups:  # torch wants names in all groups or in none.
                group.pop("param_names", None)
            self.parts[0].add_param_group(param_group)
            self._gather()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "parts" in state_dict:
            for part, saved in zip(self.parts, state_dict["parts"], strict=True):
                part.load_state_dict(saved)
        else:
            self._load_flat(state_dict)
        self._gather()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"parts": self.parts, "places": self.places}

    def _load_flat(self, saved: dict[str, Any]) -> None:
        """Loads the state that earlier releases saved, which was that of a single optimizer."""
        stored = dict(zip(map(id, self.param_groups), saved["param_groups"], strict=True))
        for part in self.parts:
            groups = [stored[id(group)] for group in part.param_groups]
            keys = [key for group in groups for key in group["params"] if key in saved["state"]]
            state = {key: saved["state"][key] for key in keys}
            part.load_state_dict({"state": state, "param_groups": groups})

    def _gather(self) -> None:
        def place(group: dict[str, Any]) -> int:
            last = len(self.places)
            return min((self.places.get(param, last) for param in group["params"]), default=last)

        self.param_groups = sorted((g for part in self.parts for g in part.param_groups), key=place)
        self.state = defaultdict(dict)
        for part in self.parts:
            self.state.update(getattr(part, "state", {}))

    def _switch(self, mode: str) -> None:
        for part in filter(is_schedule_free, self.parts):
            getattr(part, mode)()


def hidden_and_others(groups: Groups, for_hidden: Builder, for_others: Builder) -> Combined:
    """Gives the groups that are marked `use_muon` to one optimizer, and the rest to another."""
    parts = []
    for is_hidden, build in ((False, for_others), (True, for_hidden)):
        own = [group for group in groups if group["use_muon"] == is_hidden]
        if own:
            parts.append(build(own))
    return Combined(parts, groups)


class Adopted(Optimizer):
    """Wraps an object that has an optimizer's methods, so that it is a torch Optimizer."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.defaults = inner, {}
        for name in ("step", "zero_grad", "state_dict", "load_state_dict"):
            setattr(self, name, getattr(inner, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


def describe_groups(optimizers: Iterable[Any], model: nn.Module) -> list[dict[str, Any]]:
    """Returns each group's optimizer, parameters and settings, as values that JSON can hold."""
    names = parameter_names(model)
    described = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            owner = _owner(optimizer, group)
            rule = getattr(owner, "rule", None)
            is_rule = hasattr(rule, "model_dump")
            settings = (rule.model_dump(mode="json") if rule and is_rule else {}) | group
            if "initial_lr" in group:
                settings["lr"] = group.get("configured_lr", group["initial_lr"])
            params: list[Tensor] = group["params"]
            built = [param for param in params if not nn.parameter.is_lazy(param)]
            described.append(
                {
                    "optimizer": type(rule if is_rule else owner).__name__,
                    "parameters": {names[p][0]: list(p.shape) for p in built if p in names},
                    "size": sum(param.numel() for param in built),
                    "settings": {
                        str(key): _as_json(value)
                        for key, value in settings.items()
                        if key not in _NOT_SETTINGS
                    },
                }
            )
    return described


def group_lines(described: Sequence[dict[str, Any]]) -> list[str]:
    """Returns two lines for each of the first groups: what it holds, and how that trains."""
    lines = []
    for index, group in enumerate(described[:PRINTED_GROUPS]):
        names = list(group["parameters"])
        more = f" and {len(names) - PRINTED_NAMES} more" if len(names) > PRINTED_NAMES else ""
        held = f"{group['size']:,} parameters in {', '.join(names[:PRINTED_NAMES])}{more}"
        settings = [f"{k}={v}" for k, v in group["settings"].items() if v is not None]
        lines += [f"group{index} {held}", f"       {group['optimizer']}: {', '.join(settings)}"]
    if len(described) > PRINTED_GROUPS:
        lines.append(f"       and {len(described) - PRINTED_GROUPS} more groups, in result.json")
    return lines


def _owner(optimizer: Any, group: dict[str, Any]) -> Any:
    if isinstance(optimizer, Combined):
        holds = (part for part in optimizer.parts if any(g is group for g in part.param_groups))
        return _owner(next(holds), group)
    return optimizer.inner if isinstance(optimizer, Adopted) else optimizer


def _as_json(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim == 0:
        return value.item()
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, torch.dtype):
        return str(value)
    return value if isinstance(value, int | float | str | None) else f"<{type(value).__name__}>"
