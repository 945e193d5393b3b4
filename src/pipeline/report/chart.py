"""Lays out lines, bands and dots in pixels, for the template to write as SVG."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

WIDTH, HEIGHT = 520, 290
LEFT, RIGHT, TOP, BOTTOM = 58, 506, 14, 244
MAX_POINTS = 250
LOG_RATIO = 20
OUTLIER_RATIO = 30
MAX_TICKS = 6
LABEL_WIDTH = 7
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
    categories: Sequence[str] = ()
    """The names of x = 0, 1, and so on."""
    level: float | None = None
    """A dashed line across."""
    x_is_setting: bool = False
    """The x axis may be logarithmic."""
    of_many_runs: bool = False
    """A run that blew up is drawn along the edge, so that it does not flatten the others."""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    is_log: bool
    start: float
    end: float

    @classmethod
    def fit(cls, values: Sequence[float], start: float, end: float, may_log: bool) -> "Axis":
        low, high = min(values, default=0.0), max(values, default=1.0)
        is_log = may_log and low > 1e-200 and high / low >= LOG_RATIO
        if is_log:
            low, high = math.log10(low), math.log10(high)
        is_flat = math.isclose(low, high, rel_tol=1e-9, abs_tol=1e-300)
        margin = max(abs(low), 1e-3) / 10 if is_flat else (high - low) / 25
        return cls(low - margin, high + margin, is_log, start, end)

    def pixel(self, value: float) -> float:
        """A value beyond the axis lands on its end."""
        place = math.log10(max(value, 1e-300)) if self.is_log else value
        share = min(1.0, max(0.0, (place - self.low) / (self.high - self.low)))
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        span = self.high - self.low
        if self.is_log:
            powers = range(math.floor(self.low), math.ceil(self.high), math.ceil(span / MAX_TICKS))
            factors = (1, 3) if span < 3.3 else (1,)
            values = [factor * 10.0**power for power in powers for factor in factors]
            values = [value for value in values if self.low <= math.log10(value) <= self.high]
        else:
            unit = 10.0 ** math.floor(math.log10(span / MAX_TICKS))
            step = next(unit * n for n in (1, 2, 5, 10, 20) if span / (unit * n) <= MAX_TICKS)
            counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
            values = [count * step for count in counts]
        return [(self.pixel(value), f"{value:,.12g}") for value in values]


@dataclass
class Drawing:
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    level: float | None
    lines: list[tuple[Line, str, str]] = field(default_factory=list)
    """Each with the pixels of its course and of its band."""
    dots: list[tuple[Dot, float, float]] = field(default_factory=list)
    beyond: list[tuple[float, float]] = field(default_factory=list)
    """Where a value lies off the scale. The last such place of a line is marked."""
    size: tuple[int, int] = (WIDTH, HEIGHT)
    frame: tuple[int, int, int, int] = (LEFT, RIGHT, TOP, BOTTOM)


def draw(chart: Chart) -> Drawing:
    courses = [_thinned(line.points) for line in chart.lines]
    bands = [_thinned(line.band) for line in chart.lines]
    xs = [point[0] for course in courses for point in course] + [dot.x for dot in chart.dots]
    ys = [y for points in (*courses, *bands) for point in points for y in point[1:]]
    heights = [dot.y for dot in chart.dots if dot.y is not None]
    ys += heights
    # Where the runs start from, or most of them end, tells what size is ordinary.
    ordinary = heights or [course[0][1] for course in courses if course]
    limit = math.inf
    if ordinary and chart.of_many_runs:
        limit = OUTLIER_RATIO * max(1.0, statistics.median_low(map(abs, ordinary)))
        ys = [y for y in ys if abs(y) <= limit]
    if chart.categories:
        xs = [-0.4, len(chart.categories) - 0.6]
    x = Axis.fit(xs, LEFT, RIGHT, chart.x_is_setting)
    has_crosses = len(heights) < len(chart.dots)
    # A log scale spreads out the low values, which helps only if most are low.
    is_mostly_low = bool(ys) and statistics.median_low(ys) < max(ys) / 3
    y = Axis.fit(ys, BOTTOM, TOP + 12 * has_crosses, is_mostly_low)

    def pixels(points: Sequence[Sequence[float]]) -> str:
        return " ".join(f"{x.pixel(point[0])},{y.pixel(point[1])}" for point in points)

    room = max(3, (RIGHT - LEFT) // LABEL_WIDTH // max(1, len(chart.categories)))
    names = [(x.pixel(n), _shortened(name, room)) for n, name in enumerate(chart.categories)]
    level = None if chart.level is None else y.pixel(chart.level)
    drawing = Drawing(names or x.ticks(), y.ticks(), level)
    for line, course, band in zip(chart.lines, courses, bands, strict=True):
        outline = [*band, *((step, high) for step, _, high in reversed(band))]
        # A lone point is drawn as a line of no length, whose round cap shows.
        drawing.lines.append((line, pixels(course * (1 + (len(course) == 1))), pixels(outline)))
        drawing.beyond += [(x.pixel(a), y.pixel(b)) for a, b in course if abs(b) > limit][-1:]
    drawing.lines.sort(key=lambda drawn: drawn[0].colour is not None)
    for dot in chart.dots:
        drawing.dots.append((dot, x.pixel(dot.x), TOP if dot.y is None else y.pixel(dot.y)))
        if dot.y is not None and abs(dot.y) > limit:
            drawing.beyond.append(drawing.dots[-1][1:])
    return drawing


def _thinned(points: Sequence[Sequence[float]]) -> list[Sequence[float]]:
    finite = [point for point in points if all(abs(value) < 1e300 for value in point)]
    if len(finite) <= MAX_POINTS:
        return finite
    return [finite[n * (len(finite) - 1) // (MAX_POINTS - 1)] for n in range(MAX_POINTS)]


def _shortened(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[: room - 1]}…"
