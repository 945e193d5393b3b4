"""Stored runs and sweeps as Python objects. Torch is imported only when a model is needed."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.core.console import format_value, short_path
from pipeline.store.folder import RunFolder
from pipeline.store.journal import read_history
from pipeline.store.locate import find_run
from pipeline.store.sweep import read_summary

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from pipeline.run.saved.predict import Predictor
    from pipeline.store.result import Result, Status


class Run:
    """A stored run. Its record is read afresh each time, and its weights once."""

    def __init__(self, folder: RunFolder | Path | str) -> None:
        self._folder = folder if isinstance(folder, RunFolder) else RunFolder(folder)

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def result(self) -> Result:
        """Everything in result.json."""
        return self._folder.read_result()

    @property
    def status(self) -> Status:
        return self.result.status

    @property
    def run_id(self) -> str | None:
        """The run's ID in MLflow, or None until MLflow has been reached."""
        return self.result.run_id

    @property
    def steps(self) -> int:
        return self.result.steps

    @property
    def objective(self) -> float | None:
        return self.result.objective

    @property
    def metrics(self) -> dict[str, dict[str, int | float | None]]:
        """The scores of the kept weights, as metrics["test"]["accuracy"]."""
        return self.result.metrics

    @property
    def exports(self) -> dict[str, dict[str, Path]]:
        """Absolute paths, as exports["final"]["onnx"]."""
        return {
            name: {exporter: self.path / path for exporter, path in paths.items()}
            for name, paths in self.result.exports.items()
        }

    @property
    def history(self) -> dict[str, list[tuple[int, float]]]:
        """Each metric's (step, value) pairs, as history["train/loss"]."""
        return read_history(self._folder.journal_file)

    @cached_property
    def model(self) -> nn.Module:
        """The network with the kept weights, in eval mode. It takes encoded inputs."""
        from pipeline.run.saved.export import read_config
        from pipeline.run.saved.network import rebuild

        return rebuild(self._folder, read_config(self._folder))

    def predict(self, rows: Any = None) -> pd.DataFrame:
        """Returns a row for each given row: `prediction`, and `probability_<label>` for classes.

        Takes what the run was trained on, or a file of it: a DataFrame, a list of dicts, a dict
        of columns or an Arrow table; an array; image paths or a folder; or a list of texts.
        Without rows, your own LightningModule predicts on its project's predict_dataloader.
        """
        return self._predictor.frame(rows)

    @cached_property
    def _predictor(self) -> Predictor:
        from pipeline.run.saved.predict import Predictor

        return Predictor(self._folder)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        result = self.result
        parts = [f"{short_path(self.path)}: {result.status}", f"{result.steps} steps"]
        if result.objective is not None:
            parts.append(f"{result.objective_name} {format_value(result.objective)}")
        return f"<Run {', '.join(parts)}>"

    def _repr_html_(self) -> str:
        from pipeline.report.sweep import run_html

        return run_html(self.path)


def load(run: str | Path | Run) -> Run:
    """Opens a run folder, an MLflow run ID or `latest`. A sweep stands for its winner."""
    return Run(find_run(run.path if isinstance(run, Run) else run))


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
        from pipeline.report.sweep import sweep_html

        return sweep_html(self.path)
