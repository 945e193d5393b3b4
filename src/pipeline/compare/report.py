"""Writes a comparison's report: the page, the tables as CSV and LaTeX, and the charts as PDF."""

import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from pipeline.compare import studies, tables
from pipeline.compare.record import ComparedRun, Comparison, Experiment
from pipeline.compare.tuning import RATE
from pipeline.core.charts.kinds import Chart, Dot, Line
from pipeline.core.console import format_value
from pipeline.core.errors import UserError
from pipeline.core.files import as_csv, write_text
from pipeline.core.plugin.config import TRAINING_LOSS
from pipeline.report.page import (
    REPORT_FILE,
    Block,
    Cell,
    Charts,
    Page,
    Paragraph,
    Section,
    Table,
    write_page,
)
from pipeline.store.folder import RunFolder
from pipeline.store.journal import read_history

LEGEND = "Bands span the seeds. Winners are ringed, and a cross is a failed trial."
TABLES, FIGURES = "tables", "figures"
Row = dict[str, object]
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, it would be read as an option.
    "±": r"$\pm$",
}


def write_report(path: Path, comparison: Comparison) -> None:
    from pipeline.core.charts.draw import save_chart

    write_page(comparison_page(path, comparison), path / REPORT_FILE)
    folder = path / TABLES
    folder.mkdir(exist_ok=True)
    write_text(folder / "scores.csv", as_csv(score_rows(comparison)))
    write_text(folder / "runs.csv", as_csv(run_rows(comparison)))
    write_text(folder / "verdicts.tex", _as_latex(tables.overall_table(comparison)))
    paragraphs = [*_method(comparison), *tables.warnings(comparison)]
    write_text(folder / "protocol.tex", "\n\n".join(map(_escaped, paragraphs)) + "\n")
    # An extension may lose a speed-up or a chart, and their old files must not outlive them.
    inventory = RunFolder(path).inventory
    for file in [folder / "speed-ups.tex", *path.glob(f"{FIGURES}/study-*.pdf")]:
        inventory.discard(file)
    for name, table in studies.named_tables(comparison).items():
        write_text(folder / f"{_file_name(name)}.tex", _as_latex(table))
    charts = [*studies.score_charts(comparison), *studies.scaling_charts(comparison)]
    for number, chart in enumerate(charts, 1):
        save_chart(chart, path / FIGURES / f"study-{number}-{_file_name(chart.title)}.pdf")
    for number, experiment in enumerate(comparison.experiments, 1):
        stem = f"{number}-{_file_name(experiment.name)}"
        for name, table in (
            ("scores", tables.score_table(experiment)),
            ("tuning", tables.tuning_table(experiment)),
            ("settings", tables.settings_table(experiment)),
        ):
            write_text(folder / f"{stem}-{name}.tex", _as_latex(table))
        for name, chart in _charts(path, experiment).items():
            save_chart(chart, path / FIGURES / f"{stem}-{_file_name(name)}.pdf")


def score_rows(comparison: Comparison) -> list[Row]:
    """Returns a row for each optimizer on each experiment, with unrounded numbers."""
    rows = []
    speedups = {
        (budget.experiment, label): budget
        for study in comparison.studies
        for label, speedup in study.speedups.items()
        for budget in speedup.budgets
    }
    for experiment in comparison.experiments:
        for label, optimizer in experiment.optimizers.items():
            score, judged, pace = optimizer.test, optimizer.against_first, optimizer.pace
            gap, speedup = judged and judged.difference, speedups.get((experiment.name, label))
            row: Row = {
                "experiment": experiment.name,
                "optimizer": label,
                "metric": experiment.metric,
                "mean": score and score.mean,
                "low": score and score.low,
                "high": score and score.high,
                "difference": gap and gap.mean,
                "difference_low": gap and gap.low,
                "difference_high": gap and gap.high,
                "p_value": judged and judged.p_value,
                "verdict": judged and judged.verdict,
                "against": judged and experiment.against(label),
                "tuned": tables.tuned(optimizer.winner),
                "seeds": len(optimizer.seeds),
                "trials": len(optimizer.trials),
                "extra_trials": len(optimizer.extra_trials),
                "steps": pace and pace.steps,
                "speedup": speedup and speedup.ratio,
                "speedup_low": speedup and speedup.low,
                "speedup_high": speedup and speedup.high,
                "seconds_per_step": pace and pace.seconds_per_step,
                "state_bytes": pace and pace.state_bytes,
            }
            rows.append(row | experiment.swept)
    return rows


def run_rows(comparison: Comparison) -> list[Row]:
    return [
        {"experiment": experiment.name, "optimizer": label, "role": role}
        | run.model_dump(exclude={"settings"})
        | run.settings
        for experiment in comparison.experiments
        for label, optimizer in experiment.optimizers.items()
        for role, run in optimizer.runs()
    ]


def _as_latex(table: Table) -> str:
    header, *rows = (
        " & ".join(_escaped(format_value(cell)) for cell in row) + r" \\"
        for row in (table.header, *table.rows)
    )
    lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{'l' * len(table.header)}}}"]
    lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def _file_name(text: str) -> str:
    return re.sub(r"\W+", "-", text).strip("-")[:80]


def comparison_page(path: Path, comparison: Comparison) -> Page:
    if comparison.status != "finished":
        raise UserError(
            f"This comparison has no verdicts yet: its status is {comparison.status}. Finish it "
            f"with `pipeline resume {RunFolder(path)}`, or report on its tuning/ or seeds/ folder."
        )
    request, experiments = comparison.request, comparison.experiments
    overall: list[Block] = [tables.overall_table(comparison)] if experiments[1:] else []
    overall += [Paragraph(tables.sentence(comparison, label)) for label in comparison.verdicts]
    overall += [Paragraph(warning, "warning") for warning in tables.warnings(comparison)]
    results, details = [], []
    for experiment in experiments:
        first, second = _results(path, comparison, experiment)
        results.append(Section(experiment.name, first))
        details += [
            Section(f"{experiment.name}: tuning", second, is_detail=True),
            Section(f"{experiment.name}: settings", _settings(experiment), is_folded=True),
            Section(f"{experiment.name}: every run", _runs(experiment), is_folded=True),
        ]
    versions = [[name, ", ".join(found)] for name, found in comparison.versions.items()]
    method: list[Block] = [Paragraph(paragraph) for paragraph in _method(comparison)]
    method += [Table(["software", "version"], versions)] if versions else []
    sections = [Section("Verdicts", overall), *studies.sections(comparison), *results]
    sections += [Section("The protocol", method, is_detail=True), *details]
    facts = {"suite": request.suite, "trials in a tuning": request.trials, "seeds": request.seeds}
    return Page("Optimizer comparison", tables.title(comparison), facts, sections)


def _method(comparison: Comparison) -> list[str]:
    return [*tables.method(comparison), *studies.method(comparison)]


def _results(
    path: Path, comparison: Comparison, experiment: Experiment
) -> tuple[list[Block], list[Block]]:
    """Returns the blocks with the verdicts, and those about the tuning."""
    charts = _charts(path, experiment)
    further = [charts.pop(name) for name in ("range", "training") if name in charts]
    notes = [experiment.budget and f"{experiment.budget} a run", tables.about(experiment)]
    return [
        tables.score_table(experiment, with_other_metrics=True),
        Paragraph(
            f"{'; '.join(filter(None, notes))}. {tables.about_intervals(comparison)}", "caption"
        ),
        *(Paragraph(warning, "warning") for warning in experiment.warnings),
        Charts(list(charts.values())),
        Paragraph(LEGEND, "caption"),
    ], [
        tables.tuning_table(experiment),
        tables.settings_table(experiment),
        Paragraph(tables.about_shared_settings(experiment), "caption"),
        Charts(further),
    ]


def _settings(experiment: Experiment) -> list[Block]:
    blocks: list[Block] = []
    rows = [[key, str(value)] for key, value in experiment.settings.items()]
    for label, optimizer in experiment.optimizers.items():
        rows += [[f"{label}.{key}", str(value)] for key, value in optimizer.settings.items()]
        blocks += [Paragraph(optimizer.reproduce, "code")] if optimizer.reproduce else []
    blocks[:0] = [Paragraph("To train the winners again:")] if blocks else []
    return [*blocks, Table(["key", "value"], rows)] if rows else blocks


def _runs(experiment: Experiment) -> list[Block]:
    colours = {label: colour for colour, label in enumerate(experiment.optimizers)}
    rows = [
        [
            Cell(label, colour=colours[label]),
            *(role, run.seed, tables.tuned(run), run.validation, run.test, run.folder, run.error),
        ]
        for label, optimizer in experiment.optimizers.items()
        for role, run in optimizer.runs()
    ]
    scores = [experiment.objective, experiment.metric]
    return [Table(["optimizer", "role", "seed", "settings", *scores, "folder", "failure"], rows)]


def _charts(path: Path, experiment: Experiment) -> dict[str, Chart]:
    """Returns an experiment's charts, by names that suit files."""
    charts = {"validation": _curves(path, experiment, experiment.curve_key, experiment.objective)}
    for key in _numeric_keys(experiment):
        charts[key.removeprefix("optimizer.")] = _sensitivity(experiment, key)
    charts["training"] = _curves(path, experiment, TRAINING_LOSS, TRAINING_LOSS)
    if any(optimizer.is_range_found for optimizer in experiment.optimizers.values()):
        charts["range"] = _range_finding(experiment)
    # A run of a few steps may have logged only its last loss, which the tables show better.
    for name in ("validation", "training"):
        if all(len(line.points) < 2 for line in charts[name].lines):
            del charts[name]
    return charts


def _curves(path: Path, experiment: Experiment, key: str, name: str) -> Chart:
    lines = []
    for colour, (label, optimizer) in enumerate(experiment.optimizers.items()):
        by_step = _by_step(path, [run for run in optimizer.seeds if not run.failure], key)
        middle = [(step, statistics.median(values)) for step, values in by_step.items()]
        band = [(step, min(values), max(values)) for step, values in by_step.items()]
        lines += [Line(label, middle, colour, band)] if middle else []
    title = f"{experiment.name}: the winners, median over the seeds"
    return Chart(title, "step", lines, y_label=name, of_many_runs=True)


def _by_step(path: Path, runs: Sequence[ComparedRun], key: str) -> dict[int, list[float]]:
    by_step: dict[int, list[float]] = {}
    for run in runs:
        for step, value in read_history(RunFolder(path / run.folder).journal_file).get(key, []):
            if math.isfinite(value):
                by_step.setdefault(step, []).append(value)
    return dict(sorted(by_step.items()))


def _numeric_keys(experiment: Experiment) -> list[str]:
    runs = [run for optimizer in experiment.optimizers.values() for run in optimizer.trials]
    settings = [item for run in runs for item in run.settings.items()]
    others = {key for key, value in settings if type(value) not in (int, float)}
    return [key for key in dict(settings) if key not in others]


def _sensitivity(experiment: Experiment, key: str) -> Chart:
    lines, dots = [], []
    for colour, (label, optimizer) in enumerate(experiment.optimizers.items()):
        if key in optimizer.space:
            won = {run.folder for run in (*optimizer.seeds, optimizer.winner) if run}
            dots += [_dot(label, run, key, colour, run.folder in won) for run in optimizer.trials]
            lines.append(Line(label, [], colour))
    return _objective_against(key, f"{experiment.name}: the tuning trials", experiment, lines, dots)


def _range_finding(experiment: Experiment) -> Chart:
    lines, dots = [], []
    for colour, (label, optimizer) in enumerate(experiment.optimizers.items()):
        if optimizer.is_range_found:
            runs = optimizer.extra_trials
            dots += [_dot(label, run, RATE, colour) for run in runs]
            scan = [run for run in runs if run.seed == runs[0].seed]
            points = [(r.settings[RATE], r.validation) for r in scan if r.validation is not None]
            lines.append(Line(label, sorted(points), colour))
    title = f"{experiment.name}: the extra trials that found the range"
    return _objective_against(RATE, title, experiment, lines, dots)


def _objective_against(
    key: str, title: str, experiment: Experiment, lines: list[Line], dots: list[Dot]
) -> Chart:
    name = experiment.objective
    return Chart(title, key, lines, dots, y_label=name, x_is_setting=True, of_many_runs=True)


def _dot(label: str, run: ComparedRun, key: str, colour: int, is_best: bool = False) -> Dot:
    outcome = run.failure or format_value(run.validation)
    about = f"{label} {tables.tuned(run)} seed={run.seed}: {outcome}"
    return Dot(about, run.settings[key], run.validation, colour, is_best)
