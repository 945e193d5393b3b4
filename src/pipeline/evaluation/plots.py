"""A confusion matrix or a residual plot, gathered batch by batch."""

from collections import Counter
from pathlib import Path

import numpy as np
import torch

from pipeline.charts.kinds import Chart, Dot, Heatmap
from pipeline.console import warn
from pipeline.plugin.schema import Schema

MAX_CLASSES = 20
MAX_POINTS = 3000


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
        names = [str(self._labels[index]) for index in shown]
        if others := len(self._labels) - len(shown):
            names.append(f"({others:,} others)")
        places = {index: place for place, index in enumerate(shown)}
        cells = np.zeros((len(names), len(names)), dtype=np.int64)
        for (actual, predicted), count in self.counts.items():
            cells[places.get(actual, -1), places.get(predicted, -1)] += count
        return names, cells

    def save(self, path: Path, title: str) -> None:
        names, cells = self.table()
        title = f"{title}: confusion matrix of {cells.sum():,} rows"
        _save(Heatmap(title, "predicted", "true", names, cells.tolist()), path)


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
        shown = f"{len(self.points):,} of " if self._stride > 1 else ""
        title = f"{title}: residuals of {shown}{self._rows:,} rows, in the target's units"
        dots = [Dot("", x, y) for x, y in self.points.reshape(-1, 2).tolist()]
        _save(Chart(title, "predicted", dots=dots, y_label="true - predicted", level=0), path)


Plot = ConfusionMatrix | Residuals
PLOTS: dict[str | None, type[Plot]] = {
    "confusion_matrix": ConfusionMatrix,
    "residuals": Residuals,
}


def _save(chart: Chart | Heatmap, path: Path) -> None:
    try:
        from pipeline.charts.draw import save_chart

        save_chart(chart, path)
    except Exception as error:  # The run's results matter more than a picture of them.
        warn(f"could not draw {path.name}: {type(error).__name__}: {error}")
