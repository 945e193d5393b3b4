"""Draws charts with Matplotlib, as files or as SVG for a page."""

import io
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import LogLocator, NullFormatter

from pipeline.core.charts.kinds import Chart, Dot, Heatmap, colour_of
from pipeline.core.files import replacing

GREY = "#808a99"
MAX_POINTS = 250
MAX_TICKS = 10
MAX_LABEL_LENGTH = 40
# Matplotlib's own arithmetic overflows on values near the largest float.
MAX_VALUE = 1e200
LOG_RATIO = 20
OUTLIER_RATIO = 30
STYLE = {
    "text.parse_math": False,  # A label such as $5_or_$10 is text.
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.color": GREY,
    "grid.alpha": 0.2,
    "legend.frameon": False,
    "savefig.dpi": 130,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "pipeline",  # The same chart gives the same text.
}
Tooltips = dict[str, list[str]]
"""Maps an artist's ID to the tooltip of its line, or to those of its markers."""


def save_chart(chart: Chart | Heatmap, path: Path) -> None:
    """Saves the chart as PNG or PDF, according to the path's suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with drawn(chart) as (axes, _), replacing(path) as partial:
        axes.set_title(chart.title)
        _save(axes, partial, format=path.suffix[1:])


def as_svg(chart: Chart) -> str:
    """Returns SVG to embed in an HTML page. The title is left to the page."""
    text = io.StringIO()
    with drawn(chart) as (axes, tooltips):
        _save(axes, text, format="svg", transparent=True)
    root = ElementTree.fromstring(text.getvalue())
    for element in list(root.iter()):
        # HTML knows SVG without namespaces, and a <style> would apply to the whole page.
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {key.rpartition("}")[2]: value for key, value in element.items()}
        element[:] = [child for child in element if not child.tag.endswith(("style", "metadata"))]
    for group in root.iter("g"):
        name = group.attrib.pop("id", "")
        if name in tooltips:
            group.set("class", name.partition("-")[0])
            parts = [group] if name.startswith("line") else list(group.iter("use"))
            for part, tooltip in zip(parts, tooltips[name], strict=False):
                ElementTree.SubElement(part, "title").text = _label(tooltip, 300)
    root.attrib = {"class": "chart", "role": "img", "viewBox": root.attrib["viewBox"]}
    return ElementTree.tostring(root, encoding="unicode")


def _save(axes: Axes, target: Path | io.StringIO, **options: Any) -> None:
    # A figure that has a layout engine of its own is drawn twice when it is saved.
    ConstrainedLayoutEngine().execute(axes.figure.figure)
    axes.figure.figure.savefig(target, **options)


@contextmanager
def drawn(chart: Chart | Heatmap) -> Iterator[tuple[Axes, Tooltips]]:
    """Yields the drawn chart. Neither pyplot nor the user's Matplotlib settings are used."""
    with matplotlib.style.context(STYLE, after_reset=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Matplotlib warns of missing glyphs and empty ranges.
        axes = Figure((5.4, 3.1)).add_subplot(xlabel=_label(chart.x_label), ylabel=chart.y_label)
        if isinstance(chart, Heatmap):
            _draw_heatmap(axes, chart)
            yield axes, {}
        else:
            yield axes, _draw_chart(axes, chart)


def _draw_chart(axes: Axes, chart: Chart) -> Tooltips:
    curves = [_thinned(line.points, 2) for line in chart.lines]
    bands = [_thinned(line.band, 3) for line in chart.lines]
    dots = [dot for dot in chart.dots if abs(dot.x) + abs(dot.y or 0) < MAX_VALUE]
    heights = [dot.y for dot in dots if dot.y is not None]
    ys = np.concatenate([heights, *(part[:, 1:].ravel() for part in (*curves, *bands))])
    # The dots' heights, or else the curves' first values, tell which values are outliers.
    typical = heights or [curve[0, 1] for curve in curves if len(curve)]
    low, high = -math.inf, math.inf
    if typical and chart.of_many_runs:
        ys = ys[abs(ys) <= OUTLIER_RATIO * max(1.0, statistics.median_low(map(abs, typical)))]
        low, high = ys.min(), ys.max()

    tooltips: Tooltips = {}
    legend = []
    clipped = [(dot.x, dot.y) for dot in dots if dot.y is not None and not low <= dot.y <= high]
    for number, (line, curve, band) in enumerate(zip(chart.lines, curves, bands, strict=True)):
        x, y = curve.T
        has_markers = len(x) == 1 or chart.x_values
        [artist] = axes.plot(x, y.clip(low, high), "o-" if has_markers else "-", markersize=4)
        artist.set(gid=f"line-{number}", color=GREY, alpha=0.3, linewidth=0.8, zorder=1.9)
        tooltips[f"line-{number}"] = [line.label]
        clipped += curve[(y < low) | (y > high)][-1:].tolist()
        if line.colour is not None:
            colour = colour_of(line.colour)
            artist.set(color=colour, alpha=1, linewidth=1.5, zorder=2)
            legend.append((artist, _label(line.label)))
            edges = band[:, 1:].clip(low, high).T
            axes.fill_between(band[:, 0], *edges, color=colour, alpha=0.16, linewidth=0)
    tooltips |= _draw_dots(axes, dots, low, high)
    if clipped:
        x, y = np.transpose(clipped)
        legend.append((axes.plot(x, y.clip(low, high), "^", color=GREY)[0], "off the scale"))
    if chart.level is not None:
        axes.axhline(chart.level, color=GREY, linestyle="--", linewidth=1)
    if legend:
        columns = min(5, 60 // (8 + max(len(label) for _, label in legend)))
        axes.figure.legend(*zip(*legend, strict=True), loc="outside lower left", ncols=columns)
    xs = np.concatenate([[dot.x for dot in dots], *(curve[:, 0] for curve in curves)])
    _set_scales(axes, chart, xs, ys)
    return tooltips


def _draw_dots(axes: Axes, dots: Sequence[Dot], low: float, high: float) -> Tooltips:
    groups = defaultdict(list)
    tooltips: Tooltips = {}
    for dot in dots:
        groups[dot.is_best, dot.y is None, dot.colour].append(dot)
    for (is_best, has_failed, colour), group in sorted(groups.items()):
        name = f"{'crosses' if has_failed else 'dots'}-{len(tooltips)}"
        tooltips[name] = [dot.label for dot in group]
        x, y = [dot.x for dot in group], np.clip([dot.y or 0 for dot in group], low, high)
        if has_failed:
            [artist] = axes.plot(x, [0.98] * len(x), "x", transform=axes.get_xaxis_transform())
        elif is_best:
            [artist] = axes.plot(x, y, "o", markersize=7, markeredgecolor="black")
        else:
            alpha = 0.35 if len(group) > 300 else 0.75
            [artist] = axes.plot(x, y, "o", markersize=4, markeredgewidth=0, alpha=alpha)
        artist.set(gid=name, color=colour_of(colour))
    return tooltips


def _set_scales(axes: Axes, chart: Chart, xs: np.ndarray, ys: np.ndarray) -> None:
    if chart.categories:
        limit = max(3, 64 // len(chart.categories))
        axes.set_xticks(range(len(chart.categories)), [_label(c, limit) for c in chart.categories])
        axes.set_xlim(-0.5, len(chart.categories) - 0.5)
    elif (chart.x_is_setting and _spans_decades(xs)) or min(chart.x_values, default=0) > 0:
        axes.set_xscale("log")
    # A log scale spreads out the low values, which helps only if most are low.
    if chart.level != 0 and _spans_decades(ys) and np.median(ys) < ys.max() / 3:
        axes.set_yscale("log")
    if chart.y_is_rate and len(ys) and ys.min() > 0:
        axes.set(yscale="log", ylim=(ys.min() / 2, ys.max() * 2))
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if _spans_decades(ys) else (1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":  # The default labels need mathtext, which is off.
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
    if 0 < len(chart.x_values) <= MAX_TICKS and not chart.categories:
        axes.set_xticks(chart.x_values, [f"{value:,.10g}" for value in chart.x_values])
        axes.set_xticks([], minor=True)
    axes.grid(axis="y")


def _draw_heatmap(axes: Axes, heatmap: Heatmap) -> None:
    counts, names = np.array(heatmap.counts), [_label(name, 22) for name in heatmap.names]
    cell = max(0.1 + 0.075 * len(str(counts.max())), 3 / len(names), 0.25)
    longest = 0.075 * max(map(len, names))
    side = cell * len(names) + longest + 0.8
    axes.figure.figure.set_size_inches(max(side, 5.4), side)
    # The square root keeps rare mistakes visible.
    depths = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    axes.imshow(depths, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    for row, column in np.argwhere(counts):
        ink = "white" if depths[row, column] > 0.6 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=ink)
    axes.set_xticks(range(len(names)), names, rotation=90 if longest > cell else 0)
    axes.set_yticks(range(len(names)), names)


def _thinned(points: Sequence[Sequence[float]], columns: int) -> np.ndarray:
    rows = np.array(points, dtype=float).reshape(-1, columns)
    rows = rows[(abs(rows) < MAX_VALUE).all(axis=1)]
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), MAX_POINTS), dtype=int)]


def _spans_decades(values: np.ndarray) -> bool:
    return bool(len(values) and 1 / MAX_VALUE < values.min() <= values.max() / LOG_RATIO)


def _label(text: str, limit: int = MAX_LABEL_LENGTH) -> str:
    """Shortens text to one line, without the control characters that XML cannot hold."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return line if len(line) <= limit else f"{line[: limit // 2]}…{line[1 - (limit + 1) // 2 :]}"
