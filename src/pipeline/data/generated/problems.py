"""The generators. They use RandomState, whose numbers NumPy keeps from release to release."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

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
