"""The page of a comparison."""

from pathlib import Path

from pipeline.compare import figures, protocol, tables
from pipeline.compare.record import Comparison, Experiment
from pipeline.errors import UserError
from pipeline.record.folder import RunFolder
from pipeline.report.page import Block, Cell, Charts, Page, Section, Table, Text


def comparison_page(path: Path, comparison: Comparison) -> Page:
    if comparison.status != "finished":
        raise UserError(
            f"This comparison has no verdicts yet: its status is {comparison.status}. Finish it "
            f"with `pipeline resume {RunFolder(path)}`, or report on its tuning/ or seeds/ folder."
        )
    request, experiments = comparison.request, comparison.experiments
    overall: list[Block] = [tables.overall_table(comparison)] if experiments[1:] else []
    overall += [Text(warning, "warning") for warning in protocol.warnings(comparison)]
    results, details = [], []
    for experiment in experiments:
        first, second = _results(path, comparison, experiment)
        results.append(Section(experiment.name, first))
        details += [
            Section(f"{experiment.name}: tuning and speed", second, is_detail=True),
            Section(f"{experiment.name}: settings", _settings(experiment), is_folded=True),
            Section(f"{experiment.name}: every run", _runs(experiment), is_folded=True),
        ]
    versions = [[name, ", ".join(found)] for name, found in comparison.versions.items()]
    method: list[Block] = [Text(paragraph) for paragraph in protocol.method(comparison)]
    method += [Table(["software", "version"], versions)] if versions else []
    sections = [Section("Over all experiments" if experiments[1:] else "Note", overall), *results]
    sections += [Section("The protocol", method, is_detail=True), *details]
    title = f"{', '.join(comparison.verdicts)} against {comparison.baseline}"
    facts = {"suite": request.suite, "trials in a tuning": request.trials, "seeds": request.seeds}
    return Page("Optimizer comparison", title, facts, sections)


def _results(
    path: Path, comparison: Comparison, experiment: Experiment
) -> tuple[list[Block], list[Block]]:
    """The verdicts, and how they came about."""
    charts = figures.charts_of(path, experiment)
    further = [charts.pop(name) for name in ("range", "training") if name in charts]
    notes = [experiment.budget and f"{experiment.budget} a run", tables.about(experiment)]
    pace = (
        f"{tables.about_target(experiment)} Steps and times are medians over the seeds. Times "
        "include the evaluations, and depend on what else the machine was doing. The more trials "
        f"on target, and the better the median trial's {experiment.objective}, the less tuning "
        "matters."
    )
    return [
        tables.score_table(experiment, with_other_metrics=True),
        Text(
            f"{'; '.join(filter(None, notes))}. {protocol.about_intervals(comparison)}", "caption"
        ),
        *(Text(warning, "warning") for warning in experiment.warnings),
        Charts(list(charts.values())),
        Text(figures.LEGEND, "caption"),
    ], [
        tables.tuning_table(experiment),
        tables.pace_table(experiment),
        Text(pace, "caption"),
        Charts(further),
    ]


def _settings(experiment: Experiment) -> list[Block]:
    blocks: list[Block] = []
    rows = [[key, str(value)] for key, value in experiment.settings.items()]
    for label, standing in experiment.optimizers.items():
        rows += [[f"{label}.{key}", str(value)] for key, value in standing.settings.items()]
        blocks += [Text(standing.reproduce, "code")] if standing.reproduce else []
    blocks[:0] = [Text("To train the winners again:")] if blocks else []
    return [*blocks, Table(["key", "value"], rows)] if rows else blocks


def _runs(experiment: Experiment) -> list[Block]:
    colours = {label: colour for colour, label in enumerate(experiment.optimizers)}
    rows = [
        [
            Cell(label, colour=colours[label]),
            *(role, run.seed, tables.tuned(run), run.validation, run.test, run.folder, run.error),
        ]
        for label, standing in experiment.optimizers.items()
        for role, run in standing.runs()
    ]
    scores = [experiment.objective, experiment.metric]
    return [Table(["optimizer", "role", "seed", "settings", *scores, "folder", "failure"], rows)]
