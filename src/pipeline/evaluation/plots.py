"""A confusion matrix or a residual plot. Pillow draws one far sooner than Matplotlib would."""

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont

from pipeline.plugin.schema import Schema
from pipeline.record.files import replacing

MAX_CLASSES = 20
MAX_POINTS = 3000
MAX_LABEL_LENGTH = 22
INK, FAINT, GRID, BLUE = (33, 37, 41), (108, 117, 125), (226, 230, 234), (24, 95, 175)


class ConfusionMatrix:
    def __init__(self, schema: Schema) -> None:
        self._labels = schema.labels or range(schema.outputs)
        self.counts: Counter[tuple[int, int]] = Counter()
        """Rows by (true, predicted) class. Only the pairs that occur take memory."""

    def update(
        self, probabilities: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor | None
    ) -> None:
        self.counts.update(zip(targets.tolist(), probabilities.argmax(1).tolist(), strict=True))

    def table(self) -> tuple[list[str], np.ndarray]:
        """The names and counts to draw. The rarest of many classes share a row and a column."""
        sizes: Counter[int] = Counter()
        for (actual, _), count in self.counts.items():
            sizes[actual] += count
        shown = list(range(len(self._labels)))
        if len(shown) > MAX_CLASSES:
            shown = sorted(index for index, _ in sizes.most_common(MAX_CLASSES - 1))
        names = [_shorten(str(self._labels[index])) for index in shown]
        if others := len(self._labels) - len(shown):
            names.append(f"({others:,} others)")
        places = {index: place for place, index in enumerate(shown)}
        cells = np.zeros((len(names), len(names)), dtype=np.int64)
        for (actual, predicted), count in self.counts.items():
            cells[places.get(actual, -1), places.get(predicted, -1)] += count
        return names, cells

    def save(self, path: Path, title: str) -> None:
        names, cells = self.table()
        cell = max(360 // len(names), round(_font().getlength(str(cells.max()))) + 10, 32)
        longest = round(max(map(_font().getlength, names)))
        upright = longest > cell - 6
        left, top, side = longest + 54, 76, cell * len(names)
        bottom = top + side + (longest if upright else 16) + 8
        canvas = _Canvas(max(left + side + 28, 480), bottom + 44)
        canvas.heading(
            f"{title}: confusion matrix", f"{cells.sum():,} rows; shaded by share of the true class"
        )
        shares = cells / np.maximum(cells.sum(axis=1, keepdims=True), 1)
        for (row, column), count in np.ndenumerate(cells):
            x, y = left + column * cell, top + row * cell
            # The root keeps rare mistakes visible.
            depth = 0.04 + 0.96 * shares[row, column] ** 0.5
            colour = tuple(round(255 + depth * (channel - 255)) for channel in BLUE)
            canvas.draw.rectangle((x, y, x + cell - 2, y + cell - 2), colour)
            if count:
                ink = (255, 255, 255) if depth > 0.65 else INK
                canvas.text(x + cell / 2, y + cell / 2, str(count), "mm", ink)
        for place, name in enumerate(names):
            middle = (place + 0.5) * cell
            canvas.text(left - 8, top + middle, name, "rm")
            if upright:
                canvas.upright(left + middle, top + side + 6 + _font().getlength(name) / 2, name)
            else:
                canvas.text(left + middle, top + side + 6, name, "ma")
        canvas.upright(24, top + side / 2, "true", FAINT)
        canvas.text(left + side / 2, bottom + 18, "predicted", "mm", FAINT)
        canvas.save(path)


class Residuals:
    def __init__(self, schema: Schema) -> None:
        self.points = np.empty((0, 2))
        """(predicted, true - predicted) of every nth value, where n doubles as they fill up."""
        self._stride = 1
        self._rows = 0

    def update(
        self, predictions: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor | None
    ) -> None:
        points = torch.stack([predictions, targets - predictions], dim=-1).cpu().numpy()
        # [rows, outputs, 2]: whole rows are thinned out, so that no target is passed over.
        points = points.reshape(len(points), -1, 2)
        kept = points[-self._rows % self._stride :: self._stride]
        self.points = np.concatenate([self.points.reshape(-1, *kept.shape[1:]), kept])
        self._rows += len(points)
        while len(self.points) > 1 and self.points.size > 2 * MAX_POINTS:
            self.points, self._stride = self.points[::2], 2 * self._stride

    def save(self, path: Path, title: str) -> None:
        predicted, residuals = self.points.reshape(-1, 2).T
        x_ticks = _ticks(predicted.min(), predicted.max())
        y_ticks = _ticks(min(residuals.min(), 0), max(residuals.max(), 0))
        left = round(max(_font().getlength(f"{tick:,.10g}") for tick in y_ticks)) + 54
        top, right, bottom = 76, left + 600, 476
        canvas = _Canvas(right + 48, bottom + 64)
        shown = f"{len(self.points):,} of " if self._stride > 1 else ""
        canvas.heading(f"{title}: residuals", f"{shown}{self._rows:,} rows, in the target's units")
        to_x: Callable[..., Any] = functools.partial(
            np.interp, xp=x_ticks[[0, -1]], fp=(left, right)
        )
        to_y: Callable[..., Any] = functools.partial(
            np.interp, xp=y_ticks[[0, -1]], fp=(bottom, top)
        )
        for tick, x in zip(x_ticks, to_x(x_ticks), strict=True):
            canvas.draw.line((x, top, x, bottom), GRID)
            canvas.text(x, bottom + 8, f"{tick:,.10g}", "ma")
        for tick, y in zip(y_ticks, to_y(y_ticks), strict=True):
            canvas.draw.line((left, y, right, y), GRID if tick else INK)
            canvas.text(left - 8, y, f"{tick + 0:,.10g}", "rm")
        opacity = 170 if len(predicted) < 300 else 80
        for x, y in zip(to_x(predicted).tolist(), to_y(residuals).tolist(), strict=True):
            canvas.draw.circle((round(x), round(y)), 3, (*BLUE, opacity))
        canvas.upright(24, (top + bottom) / 2, "true - predicted", FAINT)
        canvas.text((left + right) / 2, bottom + 42, "predicted", "mm", FAINT)
        canvas.save(path)


Plot = ConfusionMatrix | Residuals
PLOTS: dict[str | None, type[Plot]] = {"classification": ConfusionMatrix, "regression": Residuals}


class _Canvas:
    def __init__(self, width: int, height: int) -> None:
        self._image = Image.new("RGB", (width, height), "white")
        self.draw = ImageDraw.Draw(self._image, "RGBA")

    def heading(self, title: str, remark: str) -> None:
        self.draw.text((18, 16), title, INK, _font(18))
        self.text(18, 43, remark, "la", FAINT)

    def text(self, x: float, y: float, text: str, anchor: str, ink: tuple[int, ...] = INK) -> None:
        self.draw.text((x, y), text, ink, _font(), anchor)

    def upright(self, x: float, y: float, text: str, ink: tuple[int, ...] = INK) -> None:
        """Centred on the point, and read from below."""
        mask = Image.new("L", (round(_font().getlength(text)) + 2, 20))
        ImageDraw.Draw(mask).text((1, 10), text, 255, _font(), "lm")
        corner = (round(x - 10), round(y - mask.width / 2))
        self.draw.bitmap(corner, mask.rotate(90, expand=True), ink)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            self._image.save(partial, "PNG", compress_level=1)


@functools.cache
def _font(size: int = 13) -> ImageFont.FreeTypeFont:
    # Pillow's own font lacks most accents, Greek and Cyrillic.
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)


def _ticks(low: float, high: float) -> np.ndarray:
    """Round values that span the range."""
    margin = 0 if high > low else abs(low) / 10 or 1
    return np.asarray(MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low - margin, high + margin))


def _shorten(label: str) -> str:
    line = " ".join(label.split())
    half = MAX_LABEL_LENGTH // 2
    return line if len(line) <= MAX_LABEL_LENGTH else f"{line[:half]}…{line[1 - half :]}"
