"""Charts as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass

Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[Point]
    colour: int | None = None
    """Null: grey, behind the others, and not in the legend."""
    band: Sequence[tuple[float, float, float]] = ()
    """The x, the low and the high."""


@dataclass(frozen=True)
class Dot:
    label: str
    x: float
    y: float | None
    """Null: a run that failed, drawn as a cross along the top."""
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
    """A dashed line across."""
    x_is_setting: bool = False
    """The x axis may be logarithmic."""
    of_many_runs: bool = False
    """A run that blew up is drawn along the edge, so that it does not flatten the others."""


@dataclass(frozen=True)
class Heatmap:
    """A square table of counts, shaded by each one's share of its row."""

    title: str
    x_label: str
    y_label: str
    names: Sequence[str]
    counts: Sequence[Sequence[int]]
