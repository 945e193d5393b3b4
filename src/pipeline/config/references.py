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
