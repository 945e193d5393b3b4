"""The page of a comparison."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from pipeline.charts.kinds import Chart, Dot, Line
from pipeline.compare import tables
from pipeline.compare.record import Comparison, Experiment, Run
from pipeline.console import format_value
from pipeline.errors import UserError
from pipeline.record.folder import RunFolder
from pipeline.record.journal import read_history
from pipeline.report.page import Block, Cell, Charts, Page, Section, Table, Text

METHOD = (
    "Each optimizer started from its own defaults, and had the same trials and steps, with early "
    "stopping off. Its winner was picked on validation data, and trained again on fresh seeds "
    "that all optimizers share. A verdict is better or worse when the interval of the paired "
    "difference leaves out zero. No detectable difference does not mean equal: the interval shows "
    "how large a difference may have been missed."
)


def comparison_page(path: Path, comparison: Comparison) -> Page:
    if comparison.status != "finished":
        raise UserError(
            f"This comparison has no verdicts yet: its status is {comparison.status}. Finish it "
            f"with `pipeline resume {RunFolder(path)}`, or report on its tuning/ folder."
        )
    experiments = comparison.experiments
    title = f"{', '.join(comparison.verdicts)} against {comparison.baseline}"
    sections = [Section("Over all experiments", _overall(comparison))]
    for experiment in experiments:
        sections += [
            Section(experiment.name, _results(path, comparison, experiment)),
            Section(f"{experiment.name}: speed and sensitivity", _pace(path, experiment)),
            Section(f"{experiment.name}: every run", _runs(experiment), is_folded=True),
        ]
    sections.append(Section("How to read this", [Text(METHOD), Text(tables.COVERAGE)]))
    request = comparison.request
    facts: dict[str, object] = {"trials each": request.trials, "seeds": request.seeds}
    return Page("Optimizer comparison", title, facts, sections)


def _overall(comparison: Comparison) -> list[Block]:
    experiments = comparison.experiments
    if len(experiments) == 1:
        return []
    rows = [
        [
            Cell(label, colour=colour),
            *(tables.verdict_cell(experiment.verdicts[label]) for experiment in experiments),
            tables.verdict_cell(verdict),
        ]
        for colour, (label, verdict) in enumerate(comparison.verdicts.items(), 1)
    ]
    names = [experiment.name for experiment in experiments]
    return [Table([f"against {comparison.baseline}", *names, "overall"], rows)]


def _results(path: Path, comparison: Comparison, experiment: Experiment) -> list[Block]:
    curves = _curves(path, experiment, experiment.objective, experiment.target)
    settings = [_sensitivity(experiment, key) for key in _numeric_keys(experiment)]
    notes = f"{tables.about(experiment)}. {tables.about_intervals(comparison)}"
    legend = "Bands span the seeds, and the dashed line is the target. Winners are ringed."
    if any(run.failure for s in experiment.optimizers.values() for run in s.trials):
        legend += " A cross is a failed trial."
    return [
        tables.score_table(experiment, with_other_metrics=True),
        Text(notes, "caption"),
        *(Text(warning, "warning") for warning in experiment.warnings),
        Charts([curves, *settings]),
        Text(legend, "caption"),
    ]


def _pace(path: Path, experiment: Experiment) -> list[Block]:
    caption = (
        f"{tables.about_target(experiment)} Steps and times are medians over the seeds. Times "
        "include the evaluations, and depend on what else the machine was doing. The more trials "
        f"on target, and the better the median trial's {experiment.objective}, the less tuning "
        "matters."
    )
    training = _curves(path, experiment, "train/loss")
    return [tables.pace_table(experiment), Text(caption, "caption"), Charts([training])]


def _runs(experiment: Experiment) -> list[Block]:
    rows, commands = [], []
    for colour, (label, standing) in enumerate(experiment.optimizers.items()):
        for run in (*standing.trials, *standing.seeds):
            scores = [run.validation, run.test, run.error]
            rows.append(
                [Cell(label, colour=colour), run.folder, tables.tuned(run), run.seed, *scores]
            )
        commands += [Text(standing.reproduce, "code")] if standing.reproduce else []
    header = ["optimizer", "folder", "settings", "seed", experiment.objective, experiment.metric]
    return [Text("To train the winners again:"), *commands, Table([*header, "failure"], rows)]


def _curves(path: Path, experiment: Experiment, key: str, level: float | None = None) -> Chart:
    lines = []
    for colour, (label, standing) in enumerate(experiment.optimizers.items()):
        by_step = _by_step(path, [run for run in standing.seeds if not run.failure], key)
        middle = [(step, statistics.median(values)) for step, values in by_step.items()]
        band = [(step, min(values), max(values)) for step, values in by_step.items()]
        lines += [Line(label, middle, colour, band)] if middle else []
    return Chart(
        f"{key} of the winners, median seed", "step", lines, level=level, of_many_runs=True
    )


def _by_step(path: Path, runs: Sequence[Run], key: str) -> dict[int, list[float]]:
    by_step: dict[int, list[float]] = {}
    for run in runs:
        for step, value in read_history(RunFolder(path / run.folder).journal_file).get(key, []):
            if math.isfinite(value):
                by_step.setdefault(step, []).append(value)
    return dict(sorted(by_step.items()))


def _numeric_keys(experiment: Experiment) -> list[str]:
    runs = [run for standing in experiment.optimizers.values() for run in standing.trials]
    settings = [item for run in runs for item in run.settings.items()]
    others = {key for key, value in settings if type(value) not in (int, float)}
    return [key for key in dict(settings) if key not in others]


def _sensitivity(experiment: Experiment, key: str) -> Chart:
    lines, dots = [], []
    for colour, (label, standing) in enumerate(experiment.optimizers.items()):
        if key not in standing.space:
            continue
        for run in standing.trials:
            about = f"{label} {tables.tuned(run)}: {run.failure or format_value(run.validation)}"
            dots.append(
                Dot(about, run.settings[key], run.validation, colour, run == standing.winner)
            )
        points = [
            (r.settings[key], r.validation) for r in standing.trials if r.validation is not None
        ]
        # A line between trials that differ in other settings too would mislead.
        lines.append(Line(label, sorted(points) if len(standing.space) == 1 else [], colour))
    title = f"{experiment.objective} of the tuning trials"
    return Chart(title, key, lines, dots, x_is_setting=True, of_many_runs=True)
