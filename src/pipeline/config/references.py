"""Values that are stored as references, and filled in again each time the config is read.

Those from the environment may be secret, and the run's folder may move.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pipeline.errors import UserError

RUN_FOLDER = "hydra:runtime.output_dir"
REFERENCE = re.compile(rf"\$\{{(?:oc\.env:([\w.-]+)(?:,([^{{}}]*))?|{RUN_FOLDER})\}}")
RENEWED = "PIPELINE_RENEWED"
"""The environment variable in which a user lists those whose new value is only a new secret."""
# These do not reach the training, or name files whose content is checked by itself.
_MAY_CHANGE = re.compile(r"(tracking|exporter)\..*|data\.(path|validation|test)|eval\.[^.]+\.path")


def map_text(value: Any, change: Callable[[str, str], Any], key: str = "") -> Any:
    """A copy of nested settings, with `change(dotted key, text)` in place of each text."""
    prefix = f"{key}." if key else ""
    if isinstance(value, Mapping):
        return {name: map_text(item, change, f"{prefix}{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change, f"{prefix}{index}") for index, item in enumerate(value)]
    return change(key, value) if isinstance(value, str) else value


def texts(value: Any) -> dict[str, str]:
    """Each text in nested settings, by its dotted key."""
    found: dict[str, str] = {}
    map_text(value, found.__setitem__)
    return found


def fill(key: str, text: str, folder: Path) -> str:
    def value(reference: re.Match[str]) -> str:
        name, default = reference.groups()
        if name and name not in os.environ and default is None:
            raise UserError(f"{key} is read from the environment variable {name}. Set it.")
        return os.environ.get(name, default) if name else str(folder)

    return REFERENCE.sub(value, text)


def checksum(text: str) -> str:
    """Shows that the variables have changed, and is too short to tell what they held."""
    values = [os.environ.get(name, "") for name, _ in REFERENCE.findall(text) if name]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:4]


def require_harmless_change(key: str, text: str) -> None:
    """For a stored text whose variables have changed. Only the user knows what they stand for."""
    names = [name for name, _ in REFERENCE.findall(text) if name]
    renewed = os.environ.get(RENEWED, "").split(",")
    if not (_MAY_CHANGE.fullmatch(key) or set(names) & set(renewed)):
        raise UserError(
            f"{key} is read from {' and '.join(names)}, whose value has changed since the training "
            "began. Set it back. If only a password or a token is new, say so with the environment "
            f"variable {RENEWED}={names[0]}."
        )
