"""The data plugins that supply arrays: `digits`, `arrays` and `generated`."""

import zipfile
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from pipeline.components.data.partition import CrossValidated
from pipeline.core.errors import UserError, suggest
from pipeline.core.plugin.data import Data, DataContext, Schema, Split
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.spec import InputPath, Spec

Examples = tuple[NDArray[Any], NDArray[Any]]
GENERATED_CLASSES = 10
ROLES = {
    "x": ("x", "inputs", "features", "data", "images", "arr_0"),
    "y": ("y", "targets", "target", "labels", "arr_1"),
}
_SPLITS = {"": ("", "train"), "_validation": ("validation", "valid", "val"), "_test": ("test",)}


class ArrayDataSpec(CrossValidated):
    """A data plugin that supplies arrays, which are then split, scaled and batched for it."""

    standardize: bool = True
    """Scale the inputs by the training rows' mean and deviation, per feature or channel."""
    class_weights: Literal["balanced"] | list[PositiveFloat] | None = None
    """`balanced`, or a weight for each label in sorted order. They count in training only."""

    @abstractmethod
    def arrays(self) -> Mapping[str, Any]:
        """`x` and `y`, a row each. Optional: `weight`, and fixed splits as `x_test`, `y_test`,
        `x_validation` and `y_validation`, which replace the fractions."""

    def load(self, context: DataContext) -> Data:
        from pipeline.components.data.arrays.load import load_arrays

        return load_arrays(self, context)

    def load_split(self, path: str, schema: Schema) -> Split:
        from pipeline.components.data.arrays.load import encode_split, take_rows

        return encode_split(take_rows(self.read_file(path), path), schema, path)

    def read_file(self, path: str) -> Mapping[str, Any]:
        return _read_npz(path)


class Digits(ArrayDataSpec):
    """1,797 handwritten digits of 8x8 pixels, bundled with scikit-learn."""

    def arrays(self) -> Mapping[str, Any]:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return {"x": digits.images[:, None], "y": digits.target}


class Arrays(ArrayDataSpec):
    """An .npz file with the inputs as `x` and the targets as `y`."""

    path: InputPath
    """The .npz file. It may hold fixed splits too, as x_test and y_test."""
    target: str | None = None
    """The array of targets, if it is not called y."""
    weight: str | None = None
    """An array of row weights."""

    def arrays(self) -> Mapping[str, Any]:
        return self.read_file(self.path)

    def read_file(self, path: str) -> Mapping[str, Any]:
        return _read_npz(path, self.target, self.weight)


def _read_npz(
    path: str, target: str | None = None, weight: str | None = None
) -> dict[str, NDArray[Any]]:
    """Returns the file's arrays as `x`, `y`, `weight`, `x_test` and so on, whatever their names."""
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
            found = [name for name in spellings if name in stored]
            if found:
                arrays[role + suffix] = stored[found[0]]
        if role not in arrays:
            option = " data.target names another." if role == "y" else ""
            hint = suggest(names[0], stored)
            raise UserError(f"'{path}' has no array '{names[0]}'. {hint}{option}")
    return arrays


class Generated(ArrayDataSpec):
    """Synthetic rows, the same on every run. The `quick` suite trains on them."""

    problem: Literal["clusters", "friedman", "patterns"] = "clusters"
    """32 features in 10 classes; Friedman's first regression problem; or 12x12 images."""
    rows: int = Field(20_000, ge=100, le=1_000_000)
    """How many to generate, for all splits together."""

    def arrays(self) -> Mapping[str, Any]:
        # They use RandomState, whose numbers NumPy keeps the same from release to release.
        generators = {"clusters": _clusters, "friedman": _friedman, "patterns": _patterns}
        x, y = generators[self.problem](self.rows)
        return {"x": x, "y": y}


def _clusters(rows: int) -> Examples:
    """Draws six Gaussian clusters for each class, and applies an ill-conditioned linear map."""
    random, features = np.random.RandomState(0), 32
    centres = 0.8 * random.randn(6 * GENERATED_CLASSES, features)
    mixing = np.geomspace(1, 0.05, features)[:, None] * random.randn(features, features)
    cluster = random.randint(len(centres), size=rows)
    return (centres[cluster] + random.randn(rows, features)) @ mixing, cluster % GENERATED_CLASSES


def _friedman(rows: int) -> Examples:
    """Draws the problem of Friedman 1991: five of ten features count, and the noise has std 1."""
    random = np.random.RandomState(0)
    x = random.rand(rows, 10)
    a, b, c, d, e = x.T[:5]
    return x, 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + random.randn(rows)


def _patterns(rows: int) -> Examples:
    """Draws noisy images, each with its class's 5x5 pattern at a random place."""
    random, side, size = np.random.RandomState(0), 12, 5
    shapes = random.choice([-1.0, 1.0], (GENERATED_CLASSES, size, size))
    labels = random.randint(GENERATED_CLASSES, size=rows)
    images = 0.7 * random.randn(rows, side, side)
    top, left = random.randint(side - size + 1, size=(2, rows, 1, 1))
    down, across = np.ogrid[:size, :size]
    images[np.arange(rows)[:, None, None], top + down, left + across] += shapes[labels]
    return images[:, None], labels


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"digits": Digits, "arrays": Arrays, "generated": Generated}
