"""Reads overrides as users type them, and applies them to a stored config."""

import copy
import functools
import re
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from pipeline.core.config.arithmetic import with_results
from pipeline.core.config.defaults import DEFAULT_CHOICES, default_values, spec_node
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.config import LIST_KINDS
from pipeline.core.plugin.registry import KINDS, discover

HYDRA_FUNCTION = re.compile(r"(choice|range|interval|tag|glob|sort|shuffle|int|float|str|bool)\(")


@functools.cache
def parse_override(text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException as error:
        if "=" not in text:
            raise UserError(f"'{text}' is not an override. Write it as KEY=VALUE.") from error
        cause = str(error).splitlines()[0]
        raise UserError(
            f"Cannot read the override '{text}': {cause}. "
            f"If the value is plain text, quote it: \"{text.partition('=')[0]}='...'\"."
        ) from error


def override_key(text: str) -> str:
    return text.lstrip("+~").partition("=")[0]


def picked_keys(overrides: Sequence[str]) -> list[str]:
    """Returns the keys that the overrides set. Naming a monitor sets its `name`."""
    keys = [override_key(text) for text in overrides]
    for text in overrides:
        if text.lstrip("+").startswith("monitor="):
            names = _names(parse_override(quote_plain_text(text)))
            keys += [f"monitor.{name}.name" for name in names]
    return keys


def quote(value: str) -> str:
    # Hydra keeps each override in its config, where an escaped quote would break an interpolation.
    mark = Quote.double if "${" in value and "'" in value else Quote.single
    return QuotedString(value, mark).with_quotes()


def quote_plain_text(text: str) -> str:
    """Quotes values that Hydra's grammar rejects, such as `données 1.csv` or `Mass (g)`."""
    key, equals, value = text.partition("=")
    if not equals or _parses(text) or HYDRA_FUNCTION.match(value) or value[0:1] in "'\"{":
        return text
    is_list = value.startswith("[")
    if is_list and not value.endswith("]"):
        return text
    items = _items(value[1:-1] if is_list else value)
    joined = ",".join(item if _parses(f"key={item}") else quote(item) for item in items)
    return f"{key}=[{joined}]" if is_list else f"{key}={joined}"


def _items(text: str) -> list[str]:
    """Splits the text at its commas, apart from those inside an interpolation."""
    items: list[str] = []
    for part in text.split(","):
        if items and items[-1].count("${") > items[-1].count("}"):
            items[-1] += f",{part}"
        else:
            items.append(part)
    return [item.strip() for item in items]


def for_hydra(overrides: Sequence[str]) -> list[str]:
    """Quotes overrides where needed, and merges those of one list."""
    return merge_lists([_allow_needless_plus(quote_plain_text(text)) for text in overrides])


def merge_lists(texts: list[str]) -> list[str]:
    """Merges the overrides that choose entries of one list, since Hydra keeps only one."""
    for kind in LIST_KINDS:
        own = [parse_override(text) for text in texts if text.lstrip("+").startswith(f"{kind}=")]
        if len(own) < 2 or any(override.is_sweep_override() for override in own):
            continue
        chosen = [override for override in own if not override.is_add()][-1:]
        added = [override for override in own if override.is_add()]
        names = dict.fromkeys(name for override in chosen + added for name in _names(override))
        texts = [text for text in texts if parse_override(text) not in own]
        texts.insert(0, f"{'' if chosen else '+'}{kind}=[{','.join(names)}]")
    return texts


def _allow_needless_plus(text: str) -> str:
    """Turns +trainer.KEY into ++trainer.KEY if it has a default, since Hydra would refuse it."""
    if not text.startswith("+trainer."):
        return text
    spec = discover().find("trainer", str(DEFAULT_CHOICES["trainer"])).spec
    has_value = default_values(spec).get(override_key(text).partition(".")[2]) not in (None, [], {})
    return f"+{text}" if has_value else text


def _names(override: Override) -> list[str]:
    value = override.value()
    return [str(name) for name in (value if isinstance(value, list) else [value])]


def _parses(text: str) -> bool:
    try:
        parse_override(text)
    except UserError:
        return False
    return True


def apply_overrides(settings: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Returns stored settings with the overrides applied. Groups come first, as in Hydra."""
    settings = copy.deepcopy(settings)
    parsed = [parse_override(text) for text in for_hydra(overrides)]
    for override in sorted(parsed, key=lambda override: override.key_or_group not in KINDS):
        if override.is_sweep_override():
            raise UserError(f"'{override.input_line}' is a sweep; give one value here.")
        if override.key_or_group in KINDS and not override.is_delete():
            _choose(settings, override)
        else:
            _assign(settings, override)
    return with_results(settings, [override.key_or_group for override in parsed])


def _choose(settings: dict[str, Any], override: Override) -> None:
    kind, names = override.key_or_group, _names(override)

    def node(name: str) -> dict[str, Any]:
        return spec_node(name, discover().find(kind, name).spec)

    if kind in LIST_KINDS:
        stored = settings.get(kind) or {}
        chosen = {name: stored.get(name) or node(name) for name in names}
        settings[kind] = stored | chosen if override.is_add() else chosen
    elif len(names) != 1:
        raise UserError(f"{kind} takes one name, not a list.")
    elif settings[kind]["name"] != names[0]:
        settings[kind] = node(names[0])


def _assign(settings: dict[str, Any], override: Override) -> None:
    *parents, last = override.key_or_group.split(".")
    node: Any = settings
    try:
        for part in parents:
            if isinstance(node, dict) and node.get(part) is None:
                node[part] = {}
            node = node[int(part) if isinstance(node, list) else part]
        index = int(last) if isinstance(node, list) else last
        if override.is_delete():
            del node[index]
        else:
            node[index] = override.value()
    except (LookupError, TypeError, ValueError) as error:
        hint = suggest(last, node) if isinstance(node, dict) else ""
        raise UserError(f"{override.key_or_group}: there is no such key. {hint}".strip()) from error
