"""The page of several runs, side by side."""

from collections import Counter
from collections.abc import Mapping, Sequence

from pipeline.charts.kinds import Chart, Line
from pipeline.console import short_path
from pipeline.plugin.config import TRAINING_LOSS, flatten
from pipeline.record.folder import RunFolder
from pipeline.record.inputs import differing_input, splits_differ
from pipeline.record.journal import read_history
from pipeline.record.result import Result, differing_data
from pipeline.report.page import Block, Cell, Charts, Page, Section, Table, Text
from pipeline.report.run import MAX_CHARTS, run_facts, run_name, score_rows

UNSET = "(not set)"
MAX_NAME_LENGTH = 40


def side_by_side_page(folders: Sequence[RunFolder]) -> Page:
    results = [folder.read_result() for folder in folders]
    stored = [folder.read_settings() for folder in folders]
    names = [run_name(folder, settings) for folder, settings in zip(folders, stored, strict=True)]
    counts = Counter(names)
    # Trials are named by their number, or by a list of overrides that can be long.
    names = [
        short_path(folder.path)
        if counts[name] > 1 or name.isdigit() or len(name) > MAX_NAME_LENGTH
        else name
        for name, folder in zip(names, folders, strict=True)
    ]
    header = [Cell(""), *(Cell(name, colour=colour) for colour, name in enumerate(names))]
    facts = [run_facts(result, settings) for result, settings in zip(results, stored, strict=True)]
    scores = [
        {f"{spec}/{name}": value for spec, row in score_rows(r) for name, value in row.items()}
        for r in results
    ]
    settings = _rows(
        [{key: str(value) for key, value in flatten(s).items()} for s in stored], UNSET
    )
    different = [row for row in settings if len(set(row[1:])) > 1]
    same = [row[:2] for row in settings if len(set(row[1:])) == 1]
    sections = [
        Section("Runs", [Table(header, _rows(facts)), *_warnings(folders, names, results)]),
        Section("Settings that differ", [Table(header, different) if different else Text("None.")]),
        Section(
            "Scores of the kept weights", [Table(header, _rows(scores))] if any(scores) else []
        ),
        Section("Learning curves", _overlaid_curves(folders, names, results)),
        Section("Settings in common", [Table(["key", "value"], same)], is_folded=True),
    ]
    return Page("Side by side", f"{len(folders)} runs", sections=sections)


def _rows(columns: Sequence[Mapping[str, object]], missing: object = None) -> list[list[object]]:
    keys = dict.fromkeys(key for column in columns for key in column)
    return [[key, *(column.get(key, missing) for column in columns)] for key in keys]


def _warnings(
    folders: Sequence[RunFolder], names: Sequence[str], results: Sequence[Result]
) -> list[Block]:
    notes = [f"{name}: {r.error}" for name, r in zip(names, results, strict=True) if r.error]
    if differing_data(results) or differing_input(folders):
        notes.append("These runs read different data, so their scores may not be comparable.")
    elif splits_differ(folders):
        notes.append("These runs held out different rows, so their scores may not be comparable.")
    return [Text(note, "warning") for note in notes]


def _overlaid_curves(
    folders: Sequence[RunFolder], names: Sequence[str], results: Sequence[Result]
) -> list[Block]:
    first = [*(result.objective_name for result in results), TRAINING_LOSS]
    lines: dict[str, list[Line]] = {key: [] for key in first}
    for colour, (folder, name) in enumerate(zip(folders, names, strict=True)):
        for key, points in read_history(folder.journal_file).items():
            if len(points) > 1 or key in first:
                lines.setdefault(key, []).append(Line(name, points, colour))
    charts = [Chart(key, "step", found, of_many_runs=True) for key, found in lines.items() if found]
    return [Charts(charts[:MAX_CHARTS])] if charts else []
