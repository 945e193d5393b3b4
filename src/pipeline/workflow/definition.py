"""Reads a workflow's file, applies the command line's overrides, and orders the stages."""

import copy
import functools
import graphlib
import itertools
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from pipeline.core.compat.hydra import get_yaml_loader
from pipeline.core.config.overrides import override_key, parse_override, quote_plain_text
from pipeline.core.console import short_path
from pipeline.core.credentials import hide_credentials
from pipeline.core.errors import UserError, suggest
from pipeline.sweep.ranking import may_choose_group
from pipeline.sweep.space import choices
from pipeline.workflow.action import naming
from pipeline.workflow.stage import CALL, COMMANDS, REFERENCE, Stage, is_launcher

FOLDER = Path("workflows")
MAX_STAGES = 1000
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,99}")
# These begin overrides of the whole workflow, or name what its folder holds besides the stages.
_RESERVED = ("hydra", "tracking", "provenance")
Axes = dict[tuple[str, str], list[str]]
"""The overrides to choose from, by their stage and their key."""
_QUOTING = 'Put quotes around a word that holds a comma, a bracket or ${...}, as in "seed=0,1".'


@dataclass(frozen=True)
class Definition:
    name: str
    stages: list[Stage]
    """One for each stage on each branch, after those that it refers to."""
    launcher: list[str]
    """The overrides that choose and set up the launcher."""
    tracking: list[str]


def workflow_files() -> dict[str, Path]:
    return {file.stem: file for ending in ("yml", "yaml") for file in FOLDER.glob(f"*.{ending}")}


def read_definition(name: str, overrides: Sequence[str]) -> Definition:
    """`name` is that of a file in workflows/, or the path of a file."""
    files = workflow_files()
    file = files.get(name, Path(name).expanduser())
    if not file.is_file():
        hint = suggest(name, sorted(files)) if files else "Write one, in the project's folder."
        raise UserError(f"There is no {FOLDER}/{Path(name).stem}.yaml. {hint}")
    stages = _read_stages(file)
    shared = [quote_plain_text(text) for text in overrides if _is_shared(text)]
    for text in shared:
        if parse_override(text).is_sweep_override():
            raise UserError(f"'{text}' has several values. Only a stage's keys can be swept.")
    values: Axes = {}
    for text in overrides:
        if not _is_shared(text):
            owner, override = _addressed(text, stages)
            # Both of `+monitor=a +monitor=b` are kept, and otherwise a key's last value wins.
            key = override if _adds_entry(override) else override_key(override)
            values[owner, key] = _values(override)
    for (owner, _), options in values.items():
        if not options[1:]:
            stages[owner] = _overridden(stages[owner], options[0])
    axes = {place: options for place, options in values.items() if options[1:]}
    launcher = list(filter(is_launcher, shared))
    tracking = [text for text in shared if text not in launcher]
    return Definition(file.stem, _branched(stages, axes), launcher, tracking)


def _read_stages(file: Path) -> dict[str, Stage]:
    place = short_path(file)
    try:
        with file.open("rb") as opened:
            # As in Hydra's files, 1e-3 is a number, a date is text, and no key comes twice.
            content = yaml.load(opened, get_yaml_loader())
    except yaml.parser.ParserError as error:
        raise UserError(f"Cannot read {place}: {error}\n{_QUOTING}") from error
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {place}: {error}") from error
    if not isinstance(content, dict) or not content:
        raise UserError(f"{place} has no stages. Write each as `NAME: {{train: [WORDS]}}`.")
    stages = {}
    for name, body in content.items():
        try:
            stages[name] = _read_stage(name, body)
        except UserError as error:
            raise UserError(f"{place}: {name}: {error}") from error
    return stages


def _read_stage(name: Any, body: Any) -> Stage:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise UserError("name a stage with a letter, and then letters, digits, _ and -.")
    if name in _RESERVED:
        raise UserError("that name is taken. Give the stage another.")
    known = [CALL, *COMMANDS]
    for key in body if isinstance(body, dict) else ():
        if key not in (*known, "arguments"):
            raise UserError(f"unknown key '{key}'. {suggest(str(key), [*known, 'arguments'])}")
    kinds = [key for key in body if key in known] if isinstance(body, dict) else []
    if len(kinds) != 1:
        raise UserError(f"a stage has exactly one of the keys {', '.join(known)}.")
    kind, arguments = kinds[0], body.get("arguments") or {}
    if kind != CALL:
        if "arguments" in body:
            raise UserError(f"only a call has `arguments`. List the words under `{kind}`.")
        return Stage(name, kind, _read_words(body[kind]))
    if not isinstance(body[CALL], str):
        raise UserError("name the function to call as module.function.")
    if not isinstance(arguments, dict) or not all(isinstance(key, str) for key in arguments):
        raise UserError("write `arguments` as {NAME: VALUE}.")
    return Stage(name, CALL, [body[CALL]], arguments)


def _read_words(written: Any) -> list[str]:
    if isinstance(written, str):
        try:
            return shlex.split(written)
        except ValueError as error:
            raise UserError(f"cannot split its words: {error}.") from error
    words = [] if written is None else written
    if not isinstance(words, list) or not all(type(word) in (str, int, float) for word in words):
        raise UserError("list the command's words, as in [data=digits, seed=1].")
    for before, word in itertools.pairwise(["", *words]):
        if not isinstance(word, str) and "=" in str(before):
            raise UserError(f"YAML has split '{before},{word}' into two words. {_QUOTING}")
    return list(map(str, words))


def _is_shared(override: str) -> bool:
    return is_launcher(override) or override_key(override).startswith("tracking.")


def _adds_entry(override: str) -> bool:
    return override.startswith("+") and "." not in override_key(override)


def _addressed(text: str, stages: dict[str, Stage]) -> tuple[str, str]:
    """Splits STAGE.KEY=VALUE into the stage's name and its own override."""
    name, dot, key = override_key(text).partition(".")
    if name not in stages:
        raise UserError(
            f"'{text}': there is no stage '{name}'. {suggest(name, stages)} An override is "
            "STAGE.KEY=VALUE, or one of hydra/launcher, hydra.launcher.* and tracking.*."
        )
    if not (dot and key):
        raise UserError(f"'{text}' names no key. Write it as {name}.KEY=VALUE.")
    if stages[name].kind in ("predict", "promote"):
        raise UserError(f"'{text}': `{stages[name].kind}` has no keys. Edit the stage's words.")
    signs, _, rest = text.partition(f"{name}.")
    return name, signs + rest


def _values(override: str) -> list[str]:
    """Returns an override for each swept value. An interval is left for the stage to search."""
    if REFERENCE.search(override):
        # Hydra's grammar takes few characters in a reference, so each is a mark while it parses.
        found = iter(range(len(override)))
        references = [match[0] for match in REFERENCE.finditer(override)]
        marked = _values(REFERENCE.sub(lambda _: f"@{next(found)}@", override))
        return [re.sub(r"@(\d+)@", lambda mark: references[int(mark[1])], text) for text in marked]
    parsed = parse_override(quote_plain_text(override))
    if parsed.is_interval_sweep():
        return [override]
    return list(dict.fromkeys(choices(parsed)))


def _overridden(stage: Stage, override: str) -> Stage:
    if stage.kind == CALL:
        return replace(stage, arguments=_with_argument(stage, override))
    if _adds_entry(override):
        return replace(stage, words=[*stage.words, override])
    key = override_key(override)
    same = [word for word in stage.words if "=" in word and override_key(word) == key]
    if same and same[-1].startswith("+") and override.startswith(key) and "." in key:
        override = f"+{override}"  # The key is as new to Hydra as it was with the file's value.
    return replace(stage, words=[*(word for word in stage.words if word not in same), override])


def _with_argument(stage: Stage, override: str) -> dict[str, Any]:
    arguments = node = copy.deepcopy(stage.arguments)
    *parents, last = override_key(override).removeprefix("arguments.").split(".")
    for part in parents:
        node = node.setdefault(part, {})
        if not isinstance(node, dict):
            raise UserError(f"{stage.name}.{override}: the argument '{part}' has no keys.")
    if override.startswith("~"):
        if last not in node:
            raise UserError(f"{stage.name}: there is no argument '{last}'. {suggest(last, node)}")
        del node[last]
    elif REFERENCE.search(override):
        node[last] = override.partition("=")[2].strip("'\"")
    else:
        parsed = parse_override(quote_plain_text(override))
        if parsed.is_sweep_override():
            raise UserError(f"{stage.name}.{override} has no end of values. List them.")
        node[last] = parsed.value()
    return arguments


def _branched(stages: dict[str, Stage], axes: Axes) -> list[Stage]:
    """Repeats each stage for every combination of the swept overrides that reach it."""
    upstream = {name: stage.references("stage") for name, stage in stages.items()}
    for (name, _), options in axes.items():
        for option in options:
            upstream[name] += Stage(name, CALL, [option]).references("stage")
    reaching: dict[str, set[str]] = {}
    own: dict[str, list[Stage]] = {}
    branched: dict[str, list[Stage]] = {}
    for name in _ordered(upstream):
        # One alias can point at only one model, so a promotion joins the branches.
        inherited = [] if stages[name].kind == "promote" else upstream[name]
        reaching[name] = {name}.union(*(reaching[other] for other in inherited))
        count = math.prod(len(axes[axis]) for axis in axes if axis[0] in reaching[name])
        if count + sum(map(len, branched.values())) > MAX_STAGES:
            raise UserError(f"The branches make over {MAX_STAGES:,} stages. Use fewer values.")
        own[name] = _own_branches(stages[name], [axes[axis] for axis in axes if axis[0] == name])
        owners = dict.fromkeys([*(owner for owner, _ in axes if owner in reaching[name]), name])
        branched[name] = []
        for number, point in enumerate(itertools.product(*(own[owner] for owner in owners))):
            stage = next(each for each in point if each.name == name)
            branch = {key: value for each in point for key, value in each.branch.items()}
            after = {
                other: [each.label for each in branched[other] if _agree(each.branch, branch)]
                for other in stage.references("stage")
            }
            position = number if branch else None
            branched[name].append(
                replace(stage, branch=branch, branch_number=position, after=after)
            )
    return [stage for repeats in branched.values() for stage in repeats]


def _own_branches(stage: Stage, axes: list[list[str]]) -> list[Stage]:
    """Repeats a stage for its own swept overrides. A choice gets only the keys that it has."""
    points = list(itertools.product(*axes))
    stages = [functools.reduce(_overridden, point, stage) for point in points]
    lacking: list[set[str]] = [set()] * len(stages)
    if stage.kind == "train" and any(may_choose_group(override_key(axis[0])) for axis in axes):
        from pipeline.workflow.training import lacking_keys

        with naming(stage):
            lacking = lacking_keys(stages)
    distinct: dict[str, Stage] = {}
    for each, point, keys in zip(stages, points, lacking, strict=True):
        kept = [text for text in point if override_key(text) not in keys]
        branch = {
            f"{stage.name}.{override_key(text)}": hide_credentials(text.partition("=")[2])
            for text in kept
        }
        words = [word for word in each.words if override_key(word) not in keys]
        distinct.setdefault(repr(kept), replace(each, words=words, branch=branch))
    return list(distinct.values())


def _agree(one: dict[str, str], other: dict[str, str]) -> bool:
    return all(one[key] == other[key] for key in one.keys() & other.keys())


def _ordered(upstream: dict[str, list[str]]) -> list[str]:
    """Returns the names in the file's order, as far as the references allow."""
    for name, others in upstream.items():
        for other in others:
            if other not in upstream:
                hint = suggest(other, [known for known in upstream if known != name])
                raise UserError(f"{name}: there is no stage '{other}'. {hint}")
    try:
        graphlib.TopologicalSorter(upstream).prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise UserError(f"The stages refer to each other in a cycle: {cycle}.") from error
    order: dict[str, None] = {}
    while len(order) < len(upstream):
        waiting = (name for name in upstream if name not in order)
        order[next(name for name in waiting if order.keys() >= set(upstream[name]))] = None
    return list(order)
