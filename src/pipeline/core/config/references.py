"""Finds the values that came from the environment or the run's folder, and fills them in again.

They are stored as references, since a variable may hold a secret and the folder may move.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.core.console import warn_once
from pipeline.core.errors import UserError
from pipeline.core.plugin.config import is_within

if TYPE_CHECKING:
    from omegaconf import DictConfig

RUN_FOLDER = "hydra:runtime.output_dir"
REFERENCE = re.compile(rf"\$\{{(?:oc\.env:([\w.-]+)(?:,([^{{}}]*))?|{RUN_FOLDER})\}}")
RENEWED = "PIPELINE_RENEWED"
"""In this environment variable, a user lists the variables in which only a secret has changed."""
# These keys do not affect training, or they name files whose content is checked separately.
_MAY_CHANGE = re.compile(r"(tracking|exporter)\..*|data\.(path|validation|test)|eval\.[^.]+\.path")


def map_text(value: Any, change: Callable[[str, str], Any], key: str = "") -> Any:
    """Copies nested settings, with `change(dotted key, text)` in place of each string."""
    prefix = f"{key}." if key else ""
    if isinstance(value, Mapping):
        return {name: map_text(item, change, f"{prefix}{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change, f"{prefix}{index}") for index, item in enumerate(value)]
    return change(key, value) if isinstance(value, str) else value


def texts(value: Any) -> dict[str, str]:
    """Returns each string in nested settings, by its dotted key."""
    found: dict[str, str] = {}
    map_text(value, found.__setitem__)
    return found


def escape(text: str) -> str:
    """Keeps OmegaConf from reading ${...} in the text as an interpolation."""
    return text.replace("${", r"\${")


def fill(key: str, text: str, folder: Path) -> str:
    """Replaces the references in a stored text with their current values."""

    def value(reference: re.Match[str]) -> str:
        name, default = reference.groups()
        if name and name not in os.environ and default is None:
            raise UserError(f"{key} is read from the environment variable {name}. Set it.")
        return os.environ.get(name, default) if name else str(folder)

    return REFERENCE.sub(value, text)


def checksum(text: str) -> str:
    """Returns a hash of the text's variables. It shows a change, but is too short to leak them."""
    values = [os.environ.get(name, "") for name, _ in REFERENCE.findall(text) if name]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:4]


def require_harmless_change(key: str, text: str) -> None:
    """Refuses a changed variable that may affect training, unless the user has allowed it."""
    names = [name for name, _ in REFERENCE.findall(text) if name]
    renewed = os.environ.get(RENEWED, "").split(",")
    if not (_MAY_CHANGE.fullmatch(key) or set(names) & set(renewed)):
        raise UserError(
            f"{key} is read from {' and '.join(names)}, whose value has changed since the training "
            "began. Set it back. If only a password or a token is new, say so with the environment "
            f"variable {RENEWED}={names[0]}."
        )


_RESOLVER = "pipeline.marker"
_MARK = "\ue000"
_MARKER = re.compile(f"{_MARK}([^{_MARK}]*){_MARK}")
_SOURCE = re.compile(rf"(?<=\$\{{)\s*(oc\.env\s*:|{RUN_FOLDER})")


def find_references(
    composed: "DictConfig", written: dict[str, Any], values: dict[str, Any]
) -> dict[str, str]:
    """Returns the text to store for each key that holds a reference.

    `written` is the config before it was resolved to `values`. To see where each variable ends up,
    it is resolved once more with a marker in place of each variable and of the run's folder.
    """
    from omegaconf import OmegaConf  # Reading a stored run needs none, and it is slow to import.

    redirect = f"{_RESOLVER}:"
    redirected = map_text(written, lambda _, text: _SOURCE.sub(redirect, text))
    if redirected == written:
        return {}
    read: dict[str, str] = {}

    def marker(name: str = "", *default: Any) -> Any:
        """Marks a variable, whose name may come from another, or else the run's folder."""
        name = _MARKER.sub(lambda found: os.environ.get(found[1], ""), str(name))
        if name and name not in os.environ:  # A default is no secret, so it is stored as it is.
            return None if default[0] is None else str(default[0])
        read[name] = os.environ.get(name, "")
        return f"{_MARK}{name}{_MARK}"

    # Hydra's node is slow to copy, and few configs refer to it.
    needs_hydra = "hydra" in composed and "hydra" in str(redirected)
    hydra = {"hydra": composed.hydra} if needs_hydra else {}
    marked = OmegaConf.create(redirected | hydra)
    OmegaConf.copy_cache(composed, marked)
    OmegaConf.register_new_resolver(_RESOLVER, marker, replace=True)
    try:
        stored = {
            key: (value, _as_stored(key, value, _text_at(marked, key), read))
            for key, value in texts(values).items()
        }
    finally:
        # Launchers write every resolver to their files, and this one holds the variables' values.
        OmegaConf.clear_resolver(_RESOLVER)
    return {key: text for key, (value, text) in stored.items() if text != value}


def _as_stored(key: str, value: str, marked: str | None, read: dict[str, str]) -> str:
    if marked == value:
        return value
    if marked and _MARK in marked:
        return _MARKER.sub(lambda found: _reference(found[1]), marked)
    text = value  # A resolver destroyed the marker, so look for the variables' values instead.
    for name, content in read.items():
        text = text.replace(content, _reference(name)) if content else text
    whole = next((name for name, content in read.items() if value in content), None)
    if value and whole and text == value:
        warn_once(
            f"{key} is only a part of the environment variable {whole}, so it is stored as it "
            "is. Give a secret a variable of its own."
        )
    return text


def _reference(name: str) -> str:
    return f"${{oc.env:{name}}}" if name else f"${{{RUN_FOLDER}}}"


def _text_at(node: Any, key: str) -> str | None:
    """Looks up a dotted key, where a name may itself have dots, as MLflow's tags do."""
    from omegaconf.errors import OmegaConfBaseException

    with suppress(OmegaConfBaseException, LookupError, TypeError, ValueError):
        while key:
            names = node if isinstance(node, Mapping) else range(len(node))
            name = max((n for n in names if is_within(key, str(n))), key=lambda n: len(str(n)))
            node, key = node[name], key[len(str(name)) + 1 :]
        return str(node)
    return None
