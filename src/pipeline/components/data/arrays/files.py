"""Reads .npz files under the names that people give their arrays."""

import zipfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.core.errors import UserError, suggest

ROLES = {
    "x": ("x", "inputs", "features", "data", "images", "arr_0"),
    "y": ("y", "targets", "target", "labels", "arr_1"),
}
_SPLITS = {"": ("", "train"), "_validation": ("validation", "valid", "val"), "_test": ("test",)}


def read_npz(
    path: str, target: str | None = None, weight: str | None = None
) -> dict[str, NDArray[Any]]:
    """The file's arrays as `x`, `y`, `weight`, `x_test` and so on."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:  # noqa: PTH123
            stored = {name.lower(): archive[name] for name in archive}
    except FileNotFoundError:
        raise UserError(f"There is no file '{path}'.") from None
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise UserError(
            f"Cannot read '{path}': {error}. "
            "Save arrays of numbers or strings with numpy.savez(path, x=..., y=...)."
        ) from error
    roles: dict[str, tuple[str, ...]] = dict(ROLES)
    roles |= {role: (name.lower(),) for role, name in [("y", target), ("weight", weight)] if name}
    arrays = {}
    for role, names in roles.items():
        for suffix, words in _SPLITS.items():
            spellings = [f"{n}_{w}".strip("_") for n in names for w in words]
            spellings += [f"{w}_{n}" for n in names for w in words]
            if found := next((name for name in spellings if name in stored), None):
                arrays[role + suffix] = stored[found]
        if role not in arrays:
            option = {"x": "", "y": " data.target names another.", "weight": ""}[role]
            hint = suggest(names[0], stored)
            raise UserError(f"'{path}' has no array '{names[0]}'. {hint}{option}")
    return arrays
