"""Users' own classes, named by Hydra's `_target_` convention."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import Field

from pipeline.errors import UserError, suggest
from pipeline.plugin import imports
from pipeline.plugin.registry import project_on_path
from pipeline.plugin.spec import Options

KEYWORDS = "_kwargs_"
"""Holds the arguments whose names are also keys of the spec."""
CLASS_DEFAULTS = "_class_defaults_"
"""Lists the keys that the class is not given, so that its own defaults hold."""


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
        return arguments | keywords

    def keeps_class_default(self, key: str) -> bool:
        """True for a key that a preset with a `_target_` leaves out, as it does under Hydra."""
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
    if built.pop("_recursive_", True):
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
    """Code that was written for Hydra reads its mappings by attribute."""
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
