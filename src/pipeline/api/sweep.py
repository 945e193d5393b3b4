"""The public face of a sweep folder."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.api.run import Run, load
from pipeline.console import short_path
from pipeline.record.folder import RunFolder
from pipeline.record.sweep import read_summary

if TYPE_CHECKING:
    import pandas as pd


class Sweep:
    """A stored sweep. In Jupyter it shows as its ranking and curves."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).absolute()

    @property
    def winner(self) -> Run:
        """The best trial of the best point."""
        return load(self.path)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each trial, best point first: its settings, status, scores and folder."""
        import pandas as pd

        summary = read_summary(self.path)
        ranks = {name: n for n, point in enumerate(summary.ranking, 1) for name in point.trials}
        rows = []
        for trial in summary.trials:
            folder = RunFolder(self.path / trial.folder)
            metrics = folder.read_result().metrics if folder.holds_run() else {}
            scores = {
                f"{spec}/{name}": value
                for spec, values in metrics.items()
                for name, value in values.items()
                if name != "rows"
            }
            facts = trial.model_dump(
                include={"status", "objective", "steps", "stopped_early", "error"}
            )
            facts |= {"code": trial.code} if trial.code else {}
            start = {"trial": trial.number, "rank": ranks.get(trial.folder)}
            rows.append(start | trial.settings | facts | scores | {"path": short_path(folder.path)})
        table = pd.DataFrame(rows).astype({"rank": "Int64"})
        return table.sort_values(["rank", "trial"], ignore_index=True)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        summary = read_summary(self.path)
        return f"<Sweep {short_path(self.path)}: {summary.status}, {len(summary.trials)} trials>"

    def _repr_html_(self) -> str:
        from pipeline.report.notebook import sweep_html

        return sweep_html(self.path)
