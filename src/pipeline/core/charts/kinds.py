"""Describes charts as plain data, without importing Matplotlib."""

from collections.abc import Sequence
from dataclasses import dataclass

Point = tuple[float, float]
# People with common kinds of colour blindness can tell these apart, on light and dark backgrounds.
COLOURS = ("#2a78d2", "#e07b00", "#00a07a", "#cc5fa0", "#56b4e9", "#c94a2b", "#8a6fdf", "#a39a1e")


def colour_of(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


@dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[Point]
    colour: int | None = None
    """With None, the line is grey, lies behind the others and is not in the legend."""
    band: Sequence[tuple[float, float, float]] = ()
    """The shaded band around the line, as (x, low, high)."""


@dataclass(frozen=True)
class Dot:
    label: str
    x: float
    y: float | None
    """None stands for a failed run, which is drawn as a cross along the top."""
    colour: int = 0
    is_best: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    lines: Sequence[Line] = ()
    dots: Sequence[Dot] = ()
    y_label: str = ""
    categories: Sequence[str] = ()
    """The names of x = 0, 1, and so on."""
    level: float | None = None
    """The height of a dashed horizontal line."""
    x_is_setting: bool = False
    """Whether x is a hyperparameter, whose axis may be logarithmic."""
    of_many_runs: bool = False
    """Whether to clip a diverged run to the edge, so that it does not flatten the others."""
    x_values: Sequence[float] = ()
    """The few values of x that were measured. Each gets a tick, and a marker on every line."""
    y_is_rate: bool = False
    """Whether y is a learning rate, whose axis is logarithmic however narrow its range."""


@dataclass(frozen=True)
class Heatmap:
    """A square table of counts, shaded by each one's share of its row."""

    title: str
    x_label: str
    y_label: str
    names: Sequence[str]
    counts: Sequence[Sequence[int]]
