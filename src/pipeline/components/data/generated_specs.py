"""The generators. They use RandomState, whose numbers NumPy keeps from release to release.

The `generated` data plugin.
"""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from pipeline.components.data.arrays.specs import ArrayDataSpec
from pipeline.core.plugin.hooks import hookimpl
from pipeline.core.plugin.spec import Spec

Examples = tuple[NDArray[Any], NDArray[Any]]
CLASSES = 10


def clusters(rows: int) -> Examples:
    """Six Gaussian clusters for each class, seen through an ill-conditioned linear map."""
    random, features = np.random.RandomState(0), 32
    centres = 0.8 * random.randn(6 * CLASSES, features)
    mixing = np.geomspace(1, 0.05, features)[:, None] * random.randn(features, features)
    cluster = random.randint(len(centres), size=rows)
    return (centres[cluster] + random.randn(rows, features)) @ mixing, cluster % CLASSES


def friedman(rows: int) -> Examples:
    """From Friedman 1991: five of ten features count, and the noise has a deviation of 1."""
    random = np.random.RandomState(0)
    x = random.rand(rows, 10)
    a, b, c, d, e = x.T[:5]
    return x, 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + random.randn(rows)


def patterns(rows: int) -> Examples:
    """Each class is a 5x5 pattern, put anywhere on a noisy image."""
    random, side, size = np.random.RandomState(0), 12, 5
    shapes = random.choice([-1.0, 1.0], (CLASSES, size, size))
    labels = random.randint(CLASSES, size=rows)
    images = 0.7 * random.randn(rows, side, side)
    top, left = random.randint(side - size + 1, size=(2, rows, 1, 1))
    down, across = np.ogrid[:size, :size]
    images[np.arange(rows)[:, None, None], top + down, left + across] += shapes[labels]
    return images[:, None], labels


PROBLEMS = {"clusters": clusters, "friedman": friedman, "patterns": patterns}


class Generated(ArrayDataSpec):
    """Synthetic rows, the same on every run. The `quick` suite trains on them."""

    problem: Literal["clusters", "friedman", "patterns"] = "clusters"
    """32 features in 10 classes; Friedman's first regression problem; or 12x12 images."""
    rows: int = Field(20_000, ge=100, le=1_000_000)
    """How many to generate, for all splits together."""

    def arrays(self) -> Mapping[str, Any]:

        x, y = PROBLEMS[self.problem](self.rows)
        return {"x": x, "y": y}


@hookimpl
def pipeline_components() -> dict[str, type[Spec]]:
    return {"generated": Generated}
