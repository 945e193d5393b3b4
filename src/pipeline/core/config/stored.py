"""Converts a Config to and from the content of config.yaml, which has every value but no secret."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, Protocol

import yaml

from pipeline.core.config.defaults import DEFAULT_CHOICES, default_values, spec_node
from pipeline.core.config.references import (
    REFERENCE,
    checksum,
    escape,
    fill,
    map_text,
    require_harmless_change,
    texts,
)
from pipeline.core.config.validate import validate
from pipeline.core.credentials import hide_credentials, without_credentials
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import (
    LIST_KINDS,
    Config,
    Fork,
    Lineage,
    Origin,
    Parent,
    TopLevelOptions,
    flatten,
    is_within,
)
from pipeline.core.plugin.data import SPLIT_VERSION
from pipeline.core.plugin.registry import KINDS, discover

ORIGIN = "_origin_"
"""Lists the keys that the user set, and those that hold references. Format 1 lacks it."""
CHECKSUM = ".checksum"
_TRACKING_URI = "tracking.uri"
Stored = dict[str, Any]


class RunStart(Protocol):
    """What result.json says of how a run began."""

    overrides: list[str]
    project: str
    parent: Parent | None
    fork: Fork | None
    split_version: int


def to_stored(config: Config) -> Stored:
    references = {}

    def safe(key: str, text: str) -> str:
        if key in config.origin.references:
            text = config.origin.references[key]
            references[key] = checksum(text)
        return without_credentials(text) if key == _TRACKING_URI else hide_credentials(text)

    settings: Stored = map_text(config.as_dict(), safe)
    origin = {
        "picked": list(config.origin.picked),
        "references": references,
        "has_first_defaults": config.origin.has_first_defaults,
    }
    return settings | {ORIGIN: origin}


def has_first_defaults(stored: Stored) -> bool:
    """Returns `Origin.has_first_defaults`. The releases with those defaults wrote no such key."""
    return bool(stored.get(ORIGIN, {}).get("has_first_defaults", True))


def recorded_directions(result: Any) -> dict[str, Literal["min", "max"]]:
    """Returns the objective's recorded direction. It is only real once a run has read its data."""
    has_begun = getattr(result, "data_fingerprint", "")
    return {result.objective_name: result.direction} if has_begun else {}


def settings_of(stored: Stored) -> Stored:
    return {key: value for key, value in stored.items() if key != ORIGIN}


def from_stored(
    stored: Stored,
    folder: Path,
    result: RunStart,
    overrides: Sequence[str] = (),
    *,
    lenient: bool = False,
    changeable: Collection[str] | None = None,
) -> Config:
    """Rebuilds a run's Config, with `overrides` applied.

    With `lenient`, only the components that `overrides` touch must be valid, and the others may be
    `Absent`. `changeable` lists the top-level keys that `overrides` may set.
    """
    # This imports Hydra's grammar, which commands that only list runs do not need.
    from pipeline.core.config.overrides import apply_overrides, override_key, picked_keys

    touched = [override_key(text) for text in overrides]
    origin = stored.get(ORIGIN) or {"picked": map(override_key, result.overrides), "references": {}}
    references, unset = {}, {}

    def filled(key: str, text: str) -> str:
        is_typed = any(is_within(key, typed) for typed in touched)
        if not ((is_typed or key in origin["references"]) and REFERENCE.search(text)):
            return text
        references[key] = text
        try:
            return fill(key, text, folder)
        except UserError as error:
            unset[key] = error
            return text

    settings = map_text(apply_overrides(settings_of(stored), overrides), filled)
    config = validate(
        settings,
        [*result.overrides, *overrides],
        Path(result.project),
        origin=Origin(
            (*origin["picked"], *picked_keys(overrides)),
            references,
            has_first_defaults(stored),
            recorded_directions(result),
        ),
        infer_picks=ORIGIN not in stored,
        required=touched if lenient else None,
        unreadable=unset,
    )
    for key in touched:
        if changeable is not None and key.partition(".")[0] not in changeable:
            keys = ", ".join(changeable)
            raise UserError(f"{key}: the run is already trained. Only these can change: {keys}.")
    stored_in = folder if result.parent else None
    lineage = Lineage(result.parent, result.split_version, stored_in, result.fork)
    return config.model_copy(update={"lineage": lineage})


def differences(stored: Stored, config: Config) -> list[dict[str, Any]]:
    """Returns each difference from the stored config, as {"key", "old", "new"}.

    It raises UserError if an environment variable has changed that could affect training.
    """
    current = to_stored(config)
    old, new, used = (flatten(settings_of(each)) for each in (stored, current, config.as_dict()))
    defaults = flatten(default_values(TopLevelOptions))
    for key, spec in config.specs():
        if old.get(f"{key}.name", spec.name) == spec.name and any(is_within(k, key) for k in old):
            defaults |= flatten(default_values(type(spec)), f"{key}.")
    ignored = [_TRACKING_URI]
    if not config.picked("optimizer") and _has_default_optimizer(stored):
        ignored.append("optimizer")  # The model decides it.
    if not config.picked("objective") and _has_default_objective(stored):
        ignored.append("objective")  # A ModelCheckpoint may decide it.
    for change in changed_variables(stored, config):
        key = change["key"].removesuffix(CHECKSUM)
        require_harmless_change(key, texts(stored)[key])

    def is_same(key: str) -> bool:
        before, now = old.get(key, defaults.get(key)), new.get(key)
        if before in (now, used.get(key)) or {} in (before, now):
            return True
        # Format 1 dropped whatever stood before an @.
        dropped = re.sub(r"(?<=://)[^/\s'\"]+@", "", without_credentials(str(used.get(key))))
        return ORIGIN not in stored and str(before) == dropped

    changes = [
        {"key": key, "old": old.get(key), "new": new.get(key)}
        for key in old | new
        if not (is_same(key) or any(is_within(key, other) for other in ignored))
    ]
    old_order, new_order = list(stored.get("modifier") or ()), list(config.modifier)
    if old_order != new_order and set(old_order) == set(new_order):
        changes.append({"key": "modifier", "old": old_order, "new": new_order})
    return changes


def checksums(stored: Stored) -> dict[str, str]:
    """Returns the checksum of each value that came from the environment, under KEY.checksum."""
    references, written = stored.get(ORIGIN, {}).get("references", {}), texts(stored)
    return {
        key + CHECKSUM: value
        for key, value in references.items()
        if "oc.env:" in written.get(key, "")
    }


def changed_variables(stored: Stored, config: Config) -> list[dict[str, Any]]:
    """Returns the references whose variables have changed, in the form of `differences`."""
    current = to_stored(config)
    old, new, written = checksums(stored), checksums(current), texts(stored)
    same = {key + CHECKSUM for key, text in texts(current).items() if written.get(key) == text}
    return [
        {"key": key, "old": old[key], "new": new[key]}
        for key in old
        if key in same and new.get(key, old[key]) != old[key]
    ]


def _has_default_objective(stored: Stored) -> bool:
    return ORIGIN in stored and "objective" not in stored[ORIGIN]["picked"]


def _has_default_optimizer(stored: Stored) -> bool:
    if ORIGIN in stored:
        return not any(is_within(key, "optimizer") for key in stored[ORIGIN]["picked"])
    name = str(DEFAULT_CHOICES["optimizer"])
    defaults = spec_node(name, discover().find("optimizer", name).spec)
    return bool(stored["optimizer"].items() <= defaults.items())


def as_template(run: Path) -> tuple[Stored, Origin]:
    """Returns a run's settings as defaults for a new run, and which of them the user set."""
    try:
        stored = yaml.safe_load((run / "config.yaml").read_bytes())
        result = json.loads((run / "result.json").read_bytes())
        start = SimpleNamespace(overrides=result["overrides"], project=result["project"])
        # The new run pins its own lineage.
        start.parent, start.fork, start.split_version = None, None, SPLIT_VERSION
    except (OSError, ValueError, KeyError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the run {run}: {error}") from error
    config = from_stored(stored, run, start, lenient=True)
    references = stored.get(ORIGIN, {}).get("references", {})
    values = map_text(
        settings_of(stored), lambda key, text: text if key in references else escape(text)
    )
    defaults = default_values(TopLevelOptions)
    values = values | {
        key: default | values.get(key, {})
        if isinstance(default, dict)
        else values.get(key, default)
        for key, default in defaults.items()
    }
    values["tracking"]["run_name"] = None
    components = discover().components
    for kind in KINDS:
        for node in values.get(kind, {}).values() if kind in LIST_KINDS else [values[kind]]:
            found = components[kind].get(node.get("name"))
            if found:
                node.update(default_values(found.spec) | node)
    if not config.picked("optimizer") and config.optimizer.name != DEFAULT_CHOICES["optimizer"]:
        del values["optimizer"]  # The model decides it again.
    picked = tuple(key for key in config.origin.picked if key != "tracking.run_name")
    return values, config.origin._replace(picked=picked)
