"""Checks composed settings, and words each mistake with its key and the nearest valid one."""

import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from pipeline.errors import UserError, suggest
from pipeline.plugin.config import (
    DEFAULT_OBJECTIVE,
    LIST_KINDS,
    TRAINING_LOSS,
    Config,
    TopLevelOptions,
)
from pipeline.plugin.evaluation import EvalSpec
from pipeline.plugin.registry import KINDS, Registry, discover
from pipeline.plugin.spec import Spec

Model = TypeVar("Model", bound=BaseModel)


class Incomplete(UserError):
    """Nothing is wrong but that a required value is missing."""


def validate(
    settings: DictConfig | Mapping[str, Any],
    overrides: Sequence[str] = (),
    project: Path | None = None,
) -> Config:
    """`project` is where relative paths are looked for when they are not in the current folder."""
    values = resolve(settings)
    registry = discover()
    top_level = {key: value for key, value in values.items() if key not in KINDS}
    fields = dict(parse(TopLevelOptions, top_level, "", project, siblings=[*KINDS, "experiment"]))
    for kind in KINDS:
        node = values.get(kind)
        if kind in LIST_KINDS:
            fields[kind] = {
                name: _parse_entry(registry, kind, name, entry, project)
                for name, entry in _mapping(node or {}, kind).items()
                if entry is not None
            }
        else:
            fields[kind] = parse_spec(kind, _mapping(node, kind), kind, project)
    if fields["objective"] == DEFAULT_OBJECTIVE and not _has_validation(fields):
        fields["objective"] = TRAINING_LOSS
    config = Config.model_construct(**fields, overrides=tuple(overrides))
    _check_objective(config)
    for _, spec in config.specs():
        spec.check(config)
    return config


def resolve(settings: DictConfig | Mapping[str, Any]) -> dict[str, Any]:
    """Plain values with interpolations resolved, and without Hydra's own node."""
    if not isinstance(settings, DictConfig):
        return dict(settings)
    try:
        keys = [str(key) for key in settings if key != "hydra"]
        return {key: _plain(settings[key]) for key in keys}
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def _plain(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node


def parse_spec(kind: str, node: Mapping[str, Any], key: str, project: Path | None = None) -> Spec:
    if "name" not in node:
        raise UserError(
            f"{key}: this preset does not say which {kind} it sets up. "
            "Begin its file with `defaults: [NAME]`."
        )
    return parse(discover().find(kind, str(node["name"])).spec, node, key, project)


def parse(
    options: type[Model],
    values: Mapping[str, Any],
    key: str,
    project: Path | None = None,
    siblings: Iterable[str] = (),
) -> Model:
    given = {name: value for name, value in values.items() if value != MISSING}
    try:
        return options.model_validate(given, context={"project": project})
    except ValidationError as error:
        # A value that fits no member of a union has an error for each member.
        problems: dict[str, str] = {}
        for details in sorted(error.errors(), key=lambda e: e["type"].endswith("_type")):
            problems.setdefault(*_explain(details, options, given, key, list(siblings)))
        lines = [f"{place}: {problem}" for place, problem in problems.items()]
        only_missing = all(details["type"] == "missing" for details in error.errors())
        raise (Incomplete if only_missing else UserError)("\n".join(lines)) from error


def _mapping(node: Any, key: str) -> Mapping[str, Any]:
    if not isinstance(node, Mapping):
        raise UserError(
            f"{key}: expected a group of settings, got {node!r}. Choose a component with "
            f"{key}=NAME on the command line, or `override /{key}: NAME` under `defaults:`."
        )
    return node


def _parse_entry(registry: Registry, kind: str, name: str, node: Any, project: Path | None) -> Spec:
    key = f"{kind}.{name}"
    node = _mapping(node, key)
    if "name" in node:
        return parse_spec(kind, node, key, project)
    if kind == EvalSpec.kind and name not in registry.components[kind]:
        return parse(EvalSpec, node, key, project)
    return parse_spec(kind, {"name": name, **node}, key, project)


def _has_validation(fields: Mapping[str, Any]) -> bool:
    spec = fields["eval"].get(DEFAULT_OBJECTIVE.partition("/")[0])
    return spec is not None and (spec.path is not None or fields["data"].validation != 0)


def _check_objective(config: Config) -> None:
    name, _, metric = config.objective.partition("/")
    if not metric:
        likely = f"validation/{name.removeprefix('val_')}"
        raise UserError(f"objective: write it as SPEC/METRIC, such as {likely}.")
    if config.objective == TRAINING_LOSS:
        return
    if name not in config.eval:
        hint = suggest(name, [key for key, spec in config.eval.items() if not spec.held_out])
        raise UserError(f"objective: there is no eval spec '{name}'. {hint}")
    if config.eval[name].held_out:
        raise UserError(
            f"objective: '{config.objective}' would select weights on the test set, which is "
            f"scored once and selects nothing. Use {DEFAULT_OBJECTIVE} or another spec."
        )


def _explain(
    details: ErrorDetails, options: type[BaseModel], values: Any, key: str, siblings: list[str]
) -> tuple[str, str]:
    path, owner, holder = [key] if key else [], options, options
    for part in details["loc"]:
        is_item = isinstance(values, list) and isinstance(part, int)
        is_last = details["type"] == "missing" and part == details["loc"][-1]
        if is_item or (isinstance(values, Mapping) and part in values):
            values = values[part]
        elif not is_last:
            continue  # The name of a union's member, which is no part of the key.
        path.append(str(part))
        holder = owner
        if field := owner.model_fields.get(str(part)):
            owner = _model_in(field.annotation) or owner
    place = ".".join(path)
    if details["type"] == "extra_forbidden":
        names = [field.alias or name for name, field in holder.model_fields.items()]
        names = [name for name in names if name != "name"] + (siblings if len(path) == 1 else [])
        return place, f"unknown key. {suggest(path[-1], names, place.removesuffix(path[-1]))}"
    if details["type"] == "missing":
        return place, f"a value is required. Add {place}=VALUE."
    message = details["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    if not details["loc"]:
        return place, f"{message}."
    problem = f"{message[0].lower()}{message[1:]} (got {details['input']!r})."
    if details["type"] == "literal_error":
        choices = details["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        hint = suggest(str(details["input"]), choices)
        problem += f" {hint}" if hint.endswith("?") else ""
    return place, problem


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)
