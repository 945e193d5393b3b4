"""Users' own classes, named by Hydra's `_target_` convention."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import Field

from pipeline.errors import UserError, suggest
from pipeline.plugin.spec import Options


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
        return dict(self.model_extra or {})


def locate(import_path: str, key: str) -> Callable[..., Any]:
    """Imports a dotted name. A fault inside the user's module keeps its traceback."""
    module, _, attribute = import_path.rpartition(".")
    importlib.invalidate_caches()
    try:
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
    if not callable(found):
        names = [name for name in dir(parent) if not name.startswith("_")]
        hint = suggest(attribute, names, f"{module}.")
        raise UserError(f"{key}: '{module}' has no class or function '{attribute}'. {hint}")
    return found


def call(target: Callable[..., Any], key: str, arguments: Mapping[str, Any], *args: Any) -> Any:
    """Calls the target, after building nested `_target_`s and checking the argument names."""
    built = {name: instantiate(value, f"{key}.{name}") for name, value in arguments.items()}
    args = (*args, *built.pop("_args_", ()))
    if built.pop("_partial_", False):
        return functools.partial(target, *args, **built)
    _check_arguments(target, key, built, args)
    return target(*args, **built)


def instantiate(node: Any, key: str) -> Any:
    """Builds each mapping that has a `_target_`, and leaves other values as they are."""
    if isinstance(node, list):
        return [instantiate(item, f"{key}.{index}") for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    if "_target_" not in node:
        return {name: instantiate(value, f"{key}.{name}") for name, value in node.items()}
    target = locate(str(node["_target_"]), f"{key}._target_")
    return call(target, key, {name: value for name, value in node.items() if name != "_target_"})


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
