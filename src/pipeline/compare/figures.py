"""The charts of one experiment, for the page and as files."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from pipeline.charts.kinds import Chart, Dot, Line
from pipeline.compare.points import RATE
from pipeline.compare.record import Experiment, Run
from pipeline.compare.tables import tuned
from pipeline.console import format_value
from pipeline.plugin.config import TRAINING_LOSS
from pipeline.record.folder import RunFolder
from pipeline.record.journal import read_history

LEGEND = (
    "Bands span the seeds, and the dashed line is the target. Winners are ringed, and a cross is a "
    "failed trial."
)


def charts_of(path: Path, experiment: Experiment) -> dict[str, Chart]:
    """By a name that suits a file."""
    charts = {
        "validation": _curves(path, experiment, experiment.curve_key, experiment.objective),
        **{
            key.removeprefix("optimizer."): _sensitivity(experiment, key)
            for key in _numeric(experiment)
        },
        "training": _curves(path, experiment, TRAINING_LOSS, TRAINING_LOSS),
    }
    if any(standing.is_range_found for standing in experiment.optimizers.values()):
        charts["range"] = _range_finding(experiment)
    return charts


def _curves(path: Path, experiment: Experiment, key: str, name: str) -> Chart:
    lines = []
    for colour, (label, standing) in enumerate(experiment.optimizers.items()):
        by_step = _by_step(path, [run for run in standing.seeds if not run.failure], key)
        middle = [(step, statistics.median(values)) for step, values in by_step.items()]
        band = [(step, min(values), max(values)) for step, values in by_step.items()]
        lines += [Line(label, middle, colour, band)] if middle else []
    level = None if key == TRAINING_LOSS else experiment.target
    title = f"{experiment.name}: the winners, median over the seeds"
    return Chart(title, "step", lines, y_label=name, level=level, of_many_runs=True)


def _by_step(path: Path, runs: Sequence[Run], key: str) -> dict[int, list[float]]:
    by_step: dict[int, list[float]] = {}
    for run in runs:
        for step, value in read_history(RunFolder(path / run.folder).journal_file).get(key, []):
            if math.isfinite(value):
                by_step.setdefault(step, []).append(value)
    return dict(sorted(by_step.items()))


def _numeric(experiment: Experiment) -> list[str]:
    runs = [run for standing in experiment.optimizers.values() for run in standing.trials]
    settings = [item for run in runs for item in run.settings.items()]
    others = {key for key, value in settings if type(value) not in (int, float)}
    return [key for key in dict(settings) if key not in others]


def _sensitivity(experiment: Experiment, key: str) -> Chart:
    lines, dots = [], []
    for colour, (label, standing) in enumerate(experiment.optimizers.items()):
        if key in standing.space:
            won = {run.folder for run in (*standing.seeds, standing.winner) if run}
            dots += [_dot(label, run, key, colour, run.folder in won) for run in standing.trials]
            lines.append(Line(label, [], colour))
    return _against(key, f"{experiment.name}: the tuning trials", experiment, lines, dots)


def _range_finding(experiment: Experiment) -> Chart:
    lines, dots = [], []
    for colour, (label, standing) in enumerate(experiment.optimizers.items()):
        if standing.is_range_found:
            runs = standing.extra_trials
            dots += [_dot(label, run, RATE, colour) for run in runs]
            scan = [run for run in runs if run.seed == runs[0].seed]
            points = [(r.settings[RATE], r.validation) for r in scan if r.validation is not None]
            lines.append(Line(label, sorted(points), colour))
    title = f"{experiment.name}: the extra trials that found the range"
    return _against(RATE, title, experiment, lines, dots)


def _against(
    key: str, title: str, experiment: Experiment, lines: list[Line], dots: list[Dot]
) -> Chart:
    name = experiment.objective
    return Chart(title, key, lines, dots, y_label=name, x_is_setting=True, of_many_runs=True)


def _dot(label: str, run: Run, key: str, colour: int, is_best: bool = False) -> Dot:
    about = f"{label} {tuned(run)} seed={run.seed}: {run.failure or format_value(run.validation)}"
    return Dot(about, run.settings[key], run.validation, colour, is_best)
