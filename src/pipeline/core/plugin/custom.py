"""Imports and builds users' own classes, from Hydra's `_target_` or LightningCLI's `class_path`."""

import dataclasses
import datetime
import enum
import functools
import importlib
import inspect
import pkgutil
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin import imports
from pipeline.core.plugin.registry import project_on_path
from pipeline.core.plugin.spec import Options

KEYWORDS = "_kwargs_"
"""Holds the arguments whose names are also keys of the spec."""
CLASS_DEFAULTS = "_class_defaults_"
"""Lists the keys that the class is not given, so that its own defaults hold."""
PASSED_ON = "_passed_on_"
"""Lists the keys of the spec that the class is given too, whatever its signature says."""
BY_HINTS = "hints"
"""The `_convert_` of a LightningCLI file, whose values mean what the class's type hints say."""


class Custom(Options):
    """Mixin for a `custom` spec: keys that the spec does not know go to the class."""

    import_path: str = Field(alias="_target_")
    """The class or function to call, such as my_module.MyClass. Add its arguments with +."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        cls.model_config["extra"] = "allow"  # Here, since pydantic lets the last base win.

    @property
    def arguments(self) -> dict[str, Any]:
        arguments = dict(self.model_extra or {})
        arguments.pop(CLASS_DEFAULTS, None)
        keywords: dict[str, Any] = arguments.pop(KEYWORDS, {})
        shared = {name: getattr(self, name) for name in arguments.pop(PASSED_ON, ())}
        return arguments | keywords | shared

    def keeps_class_default(self, key: str) -> bool:
        """Returns whether a preset left this key out, so that the class's own default applies."""
        return key in (self.model_extra or {}).get(CLASS_DEFAULTS, ())


@project_on_path()
def locate(import_path: str, key: str) -> Callable[..., Any]:
    """Imports a dotted name. A fault inside the user's module keeps its traceback."""
    module, _, attribute = import_path.rpartition(".")
    importlib.invalidate_caches()
    try:
        with imports.imported_by(imports.ON_REQUEST):
            parent = pkgutil.resolve_name(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise UserError(
            f"{key}: there is no module '{error.name}'. Put it in this folder, or install it."
        ) from error
    except ValueError as error:
        raise UserError(f"{key}: write '{import_path}' as module.Name.") from error
    except AttributeError as error:
        # resolve_name hides why a submodule failed to import.
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as missing:
            if not f"{module}.".startswith(f"{missing.name}."):
                raise
        raise UserError(f"{key}: cannot find '{module}'.") from error
    found: Callable[..., Any] | None = getattr(parent, attribute, None)
    if not callable(found) and module == "__main__":
        raise UserError(
            f"{key}: '{attribute}' is not defined in this process. Run the notebook cell that "
            "defines it, or move it to a file in the project and name that in config.yaml."
        )
    if not callable(found):
        names = [name for name in dir(parent) if not name.startswith("_")]
        hint = suggest(attribute, names, f"{module}.")
        raise UserError(f"{key}: '{module}' has no class or function '{attribute}'. {hint}")
    return found


@project_on_path()
def call(target: Callable[..., Any], key: str, arguments: Mapping[str, Any], *args: Any) -> Any:
    """Calls the target, after building nested `_target_`s and checking the argument names."""
    built = dict(arguments)
    convert, is_partial = built.pop("_convert_", "all"), built.pop("_partial_", False)
    if convert == BY_HINTS:
        built = _convert_arguments(target, built, key)
    elif built.pop("_recursive_", True):
        built = {name: instantiate(v, f"{key}.{name}", convert) for name, v in built.items()}
    args = (*args, *built.pop("_args_", ()))
    if convert == "none":
        built = {name: _as_config(value) for name, value in built.items()}
    if is_partial:
        return functools.partial(target, *args, **built)
    _check_arguments(target, key, built, args)
    return target(*args, **built)


def instantiate(node: Any, key: str, convert: str = "all") -> Any:
    """Builds each mapping that has a `_target_`, and leaves other values as they are.

    Hydra's own would wrap a fault in the user's code, and could not name a misspelt argument's key.
    """
    if isinstance(node, list):
        return [instantiate(item, f"{key}.{index}", convert) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    if "_target_" not in node:
        return {name: instantiate(value, f"{key}.{name}", convert) for name, value in node.items()}
    arguments = {"_convert_": convert, **node}
    return call(locate(str(arguments.pop("_target_")), f"{key}._target_"), key, arguments)


def _as_config(value: Any) -> Any:
    """Wraps a container in OmegaConf, since code written for Hydra reads keys as attributes."""
    from omegaconf import OmegaConf

    is_container = type(value) in (dict, list)
    return OmegaConf.create(value, flags={"allow_objects": True}) if is_container else value


def _check_arguments(
    target: Callable[..., Any], key: str, arguments: Mapping[str, Any], args: tuple[Any, ...]
) -> None:
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except ValueError:  # Some compiled classes have no signature.
        return
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    named = {p.name: p for p in parameters[len(args) :] if p.kind not in variadic}
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for name in arguments:
            if name not in named:
                hint = suggest(name, named, f"{key}.")
                raise UserError(f"{key}.{name}: {target.__name__} has no such argument. {hint}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise UserError(f"{target.__name__} needs '{name}'. Add +{key}.{name}=VALUE.")


def _convert_arguments(target: Any, arguments: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Converts arguments to the types that the target's hints name, as LightningCLI does."""
    hints: dict[str, Any] = {}
    # A class may hand its **kwargs on to a base class.
    bases = [base.__init__ for base in reversed(getattr(target, "__mro__", ()))]
    for function in bases or [target]:
        with suppress(NameError, TypeError):  # A hint may name what only a type checker imports.
            hints |= typing.get_type_hints(function)
    return {
        name: _convert(value, hints.get(name, Any), f"{key}.{name}")
        for name, value in arguments.items()
    }


def _convert(value: Any, hint: Any, key: str) -> Any:
    """Converts a value to the first type in the hint that fits, or else returns it as it is."""
    members = _union_members(hint)
    is_class_node = isinstance(value, dict) and "class_path" in value
    if value is None or (type(value) in members and not isinstance(value, dict | list)):
        return value
    if is_class_node:  # A class is tried first, and a plain mapping only if none fits.
        members.sort(key=lambda member: _is_subclass(typing.get_origin(member) or member, Mapping))
    for member in members:
        converted = _convert_to(value, member, key)
        if converted is not NotImplemented:
            return converted
    return value


def _convert_to(value: Any, hint: Any, key: str) -> Any:
    """Converts a value to one type. Returns NotImplemented if it does not fit."""
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if isinstance(value, list):
        if kind not in (Any, tuple, set) and not _is_subclass(list, kind):
            return NotImplemented
        is_fixed = kind is tuple and len(parts) == len(value) and ... not in parts
        hints = parts if is_fixed else [parts[0] if parts else Any] * len(value)
        items = [_convert(item, hints[n], f"{key}.{n}") for n, item in enumerate(value)]
        return kind(items) if kind in (tuple, set) else items
    if isinstance(value, dict):
        if _is_subclass(kind, Mapping) or (kind is Any and "class_path" not in value):
            names, values = parts if len(parts) == 2 else (Any, Any)
            return {
                int(name) if names is int else name: _convert(item, values, f"{key}.{name}")
                for name, item in value.items()
            }
        if "class_path" in value:
            return _from_class_path(value, hint, key)
        if dataclasses.is_dataclass(kind) or _is_subclass(kind, BaseModel):
            return call(kind, key, {**value, "_convert_": BY_HINTS})
        return NotImplemented
    if _is_subclass(kind, enum.Enum) and value in kind.__members__:
        return kind[value]
    if (
        _is_subclass(kind, (float, PurePath, datetime.timedelta, enum.Enum))
        and type(value) is not bool
    ):
        with suppress(ValidationError):
            return TypeAdapter(kind).validate_python(value)
        return NotImplemented
    return _from_name(value, hint, key) if isinstance(value, str) else NotImplemented


def _from_name(name: str, hint: Any, key: str) -> Any:
    """Looks up text that names a class, a function, or a constant such as torch.float16."""
    kind = typing.get_origin(hint) or hint
    if kind is type:
        return locate(name, key)
    is_custom_class = isinstance(kind, type) and kind.__module__ not in ("builtins", "typing")
    if not is_custom_class or _is_subclass(str, kind):
        return NotImplemented
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        found = _subclass_named(name, hint)
    if isinstance(found, type):
        return _from_class_path({"class_path": name}, hint, key)
    return found if found is not None and isinstance(found, kind) else NotImplemented


def _from_class_path(node: Mapping[str, Any], hint: Any, key: str) -> Any:
    """Builds an instance, or a factory if the hint asks for a function that returns this class."""
    path = str(node["class_path"])
    target = _subclass_named(path, hint) or locate(path, f"{key}.class_path")
    arguments = (node.get("init_args") or {}) | (node.get("dict_kwargs") or {})
    is_factory = any(_is_subclass(target, returned) for returned in _return_types(hint))
    options = {"_convert_": BY_HINTS, "_partial_": is_factory}
    return call(target, f"{key}.init_args", arguments | options)


def _subclass_named(name: str, hint: Any) -> type | None:
    """Finds an imported subclass by its bare name, which LightningCLI accepts as a `class_path`."""

    def descendants(base: type) -> Iterator[type]:
        yield base
        children: list[type] = type.__subclasses__(base)
        for child in children:
            yield from descendants(child)

    bases = [base for base in _return_types(hint) or [hint] if isinstance(base, type)]
    found = {each for base in bases for each in descendants(base) if each.__name__ == name}
    return found.pop() if len(found) == 1 else None


def _return_types(hint: Any) -> list[Any]:
    parts = typing.get_args(hint)
    return _union_members(parts[-1]) if typing.get_origin(hint) is Callable and parts else []


def _union_members(hint: Any) -> list[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return list(typing.get_args(hint)) if is_union else [hint]


def _is_subclass(kind: Any, base: Any) -> bool:
    try:
        return issubclass(kind, base)
    except TypeError:  # One of them is not a class.
        return False
