"""Validates composed settings. Each error names the key and suggests the nearest valid one."""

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
    """The config is valid except that a required value is missing."""


class Absent(Spec):
    """Holds the settings of a component that cannot be loaded here. Using it raises the reason."""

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
    """Builds a Config from plain settings, or raises UserError.

    A relative path that is not in the current folder is looked for in `project`. With
    `infer_picks`, every value that differs from its default counts as set by the user. With
    `required`, an invalid component becomes `Absent` unless it holds one of those keys.
    `unreadable` gives the error for each key whose value could not be filled in.
    """
    unreadable = {**_missing_credentials(values), **unreadable}

    def component(kind: str, key: str, node: Any) -> Spec:
        try:
            for place, unreadable_error in unreadable.items():
                if is_within(place, key):
                    raise unreadable_error
            return _parse_component(kind, key, _mapping(node, key), project)
        except UserError as error:
            if required is None or any(is_within(typed, key) for typed in required):
                raise
            return _absent(kind, node, error, project)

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
    picked = tuple(key for key in picked if not _is_removed_entry(key, fields))
    config = Config.model_construct(**fields, overrides=tuple(overrides))
    if references:  # A number is stored as it is: it is no secret, and a resume must keep it.
        text_values = texts(config.as_dict())
        references = {key: text for key, text in references.items() if key in text_values}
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


def _missing_credentials(values: Mapping[str, Any]) -> dict[str, UserError]:
    return {
        key: UserError(
            f"{key} was stored without its credentials: {text}. Give it again as {key}=VALUE. "
            "Written with ${oc.env:NAME} for the secret, it needs that only once."
        )
        for key, text in texts(values).items()
        if has_hidden_credentials(text) and not is_within(key, "tracking")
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


def _is_removed_entry(key: str, fields: Mapping[str, Any]) -> bool:
    kind, name, *_ = f"{key}.".split(".")
    return kind in LIST_KINDS and name not in ("", *fields[kind])


def _absent(kind: str, node: Mapping[str, Any], error: UserError, project: Path | None) -> Absent:
    if node.get("name") in discover().components[kind]:
        reason = f"The run's settings no longer fit {kind}={node['name']}. {error}"
    else:
        reason = (
            f"This needs the plugin {kind}={node.get('name')}, which is not here. Install it, or "
            f"work in a folder that has it in plugins/; the run began in {project}."
        )
    return Absent.model_validate({**node, "why_absent": reason})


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
    entry = key.partition(".")[2]  # Only the entries of a list, such as eval.test, have one.
    if entry and not node.get("name"):
        if kind == EvalSpec.kind and entry not in discover().components[kind]:
            return parse(EvalSpec, node, key, project)
        node = {**node, "name": entry}
    if "name" not in node:
        raise UserError(
            f"{key}: this preset does not say which {kind} it sets up. "
            "Begin its file with `defaults: [NAME]`, or name a class with `_target_`."
        )
    spec: type[Spec] = discover().find(kind, str(node["name"])).spec
    return parse(spec, node, key, project)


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
    """Returns the dotted key that one of pydantic's errors is about, and a message for it."""
    path, owner, holder = [key] if key else [], options, options
    for part in details["loc"]:
        is_item = isinstance(values, list) and isinstance(part, int)
        is_last = details["type"] == "missing" and part == details["loc"][-1]
        if is_item or (isinstance(values, Mapping) and part in values):
            values = values[part]
        elif not is_last:
            continue  # This part names a member of a union, and is not part of the key.
        path.append(str(part))
        holder = owner
        field = owner.model_fields.get(str(part))
        if field:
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
