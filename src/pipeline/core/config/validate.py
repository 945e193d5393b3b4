"""Checks composed settings, and words each mistake with its key and the nearest valid one."""

import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from pipeline.core.config.defaults import DEFAULT_CHOICES, MISSING
from pipeline.core.config.references import texts
from pipeline.core.credentials import has_hidden_credentials
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.config import (
    DEFAULT_OBJECTIVE,
    LIST_KINDS,
    TRAINING_LOSS,
    Config,
    Origin,
    TopLevelOptions,
    is_within,
)
from pipeline.core.plugin.evaluation import EvalSpec
from pipeline.core.plugin.registry import KINDS, discover
from pipeline.core.plugin.spec import Spec

Model = TypeVar("Model", bound=BaseModel)


class Incomplete(UserError):
    """Nothing is wrong but that a required value is missing."""


class Absent(Spec):
    """Holds the settings of a component that cannot be had here, and says why when it is used."""

    model_config = ConfigDict(extra="allow")

    why_absent: str

    def __getattr__(self, name: str) -> Any:
        if name in (self.model_extra or {}):
            return (self.model_extra or {})[name]
        if name.startswith("_"):
            raise AttributeError(name)
        raise UserError(self.why_absent)


def validate(
    values: Mapping[str, Any],
    overrides: Sequence[str] = (),
    project: Path | None = None,
    *,
    origin: Origin | None = None,
    infer_picks: bool = False,
    required: Sequence[str] | None = None,
    unreadable: Mapping[str, UserError] = {},
) -> Config:
    """`project` is where relative paths are looked for when they are not in the current folder.

    With `infer_picks`, whatever is not at its default counts as picked. With `required`, a
    component that holds none of those keys becomes `Absent` where it would be refused.
    """
    unreadable = {**_hidden_values(values), **unreadable}

    def component(kind: str, key: str, node: Any) -> Spec:
        try:
            if errors := [error for place, error in unreadable.items() if is_within(place, key)]:
                raise errors[0]
            return _parse_component(kind, key, _mapping(node, key), project)
        except UserError as error:
            if required is None or any(is_within(typed, key) for typed in required):
                raise
            return Absent.model_validate({**node, "why_absent": _why(kind, node, error, project)})

    top_level = {key: value for key, value in values.items() if key not in KINDS}
    fields = dict(parse(TopLevelOptions, top_level, "", project, siblings=[*KINDS, "experiment"]))
    for kind in KINDS:
        if kind in LIST_KINDS:
            nodes = _mapping(values.get(kind) or {}, kind).items()
            fields[kind] = {n: component(kind, f"{kind}.{n}", e) for n, e in nodes if e is not None}
        else:
            fields[kind] = component(kind, kind, values.get(kind))
    origin = origin or Origin((), {})
    picked, references = origin.picked, origin.references
    if infer_picks:
        picked = (*picked, *_not_at_default(fields))
    picked = tuple(key for key in picked if not _is_dropped(key, fields))
    config = Config.model_construct(**fields, overrides=tuple(overrides))
    if references:  # What has become a number is no secret, and must not change on a resume.
        is_text = texts(config.as_dict())
        references = {key: text for key, text in references.items() if key in is_text}
    origin = origin._replace(picked=tuple(sorted(set(picked))), references=references)
    config = config.model_copy(update={"origin": origin})
    if required is not None:
        return config
    if unreadable:
        raise next(iter(unreadable.values()))
    if config.objective == DEFAULT_OBJECTIVE and not _has_validation(config):
        config = config.model_copy(update={"objective": TRAINING_LOSS})
    _check_objective(config)
    for _, spec in config.specs():
        spec.check(config)
    return config


def _hidden_values(values: Mapping[str, Any]) -> dict[str, UserError]:
    return {
        key: UserError(
            f"{key} was stored without its credentials: {text}. Give it again as {key}=VALUE. "
            "Written with ${oc.env:NAME} for the secret, it needs that only once."
        )
        for key, text in texts(values).items()
        if "***" in text and has_hidden_credentials(text) and not is_within(key, "tracking")
    }


def _not_at_default(fields: Mapping[str, Any]) -> Iterable[str]:
    for kind, default in DEFAULT_CHOICES.items():
        is_list = kind in LIST_KINDS
        for name, spec in fields[kind].items() if is_list else [("", fields[kind])]:
            key = f"{kind}.{name}" if is_list else kind
            changed = spec.model_dump(exclude_defaults=True, exclude={"name", "why_absent"})
            if not isinstance(spec, Absent):
                yield from (f"{key}.{option}" for option in changed)
            if not is_list and spec.name != default:
                yield kind


def _is_dropped(key: str, fields: Mapping[str, Any]) -> bool:
    kind, name, *_ = f"{key}.".split(".")
    return kind in LIST_KINDS and name not in ("", *fields[kind])


def _why(kind: str, node: Mapping[str, Any], error: UserError, project: Path | None) -> str:
    if node.get("name") in discover().components[kind]:
        return f"The run's settings no longer fit {kind}={node['name']}. {error}"
    return (
        f"This needs the plugin {kind}={node.get('name')}, which is not here. Install it, or work "
        f"in a folder that has it in plugins/; the run began in {project}."
    )


def parse_spec(kind: str, node: Mapping[str, Any], key: str, project: Path | None = None) -> Spec:
    if "name" not in node:
        raise UserError(
            f"{key}: this preset does not say which {kind} it sets up. "
            "Begin its file with `defaults: [NAME]`, or name a class with `_target_`."
        )
    spec: type[Spec] = discover().find(kind, str(node["name"])).spec
    return parse(spec, node, key, project)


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


def _parse_component(kind: str, key: str, node: Mapping[str, Any], project: Path | None) -> Spec:
    name = key.partition(".")[2]
    if node.get("name") or not name:
        return parse_spec(kind, node, key, project)
    if kind == EvalSpec.kind and name not in discover().components[kind]:
        return parse(EvalSpec, node, key, project)
    return parse_spec(kind, {**node, "name": name}, key, project)


def _has_validation(config: Config) -> bool:
    spec = config.eval.get(DEFAULT_OBJECTIVE.partition("/")[0])
    return spec is not None and (spec.path is not None or config.data.validation != 0)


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
        hint = suggest(path[-1], names, place.removesuffix(path[-1]))
        if issubclass(holder, Spec):
            hint = holder.equivalents.get(path[-1], hint) + _other_owners(holder.kind, path[-1])
        if len(path) == 1 and siblings:
            hint += f" A key of your own is accepted once something interpolates it: ${{{place}}}."
        return place, f"unknown key. {hint}"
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


def _other_owners(kind: str, name: str) -> str:
    components = discover().components[kind].items()
    owners = [f"{kind}={choice}" for choice, c in components if name in c.spec.model_fields]
    return f" It is a key of {', '.join(owners)}." if owners else ""


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, typing.get_args(annotation))), None)
