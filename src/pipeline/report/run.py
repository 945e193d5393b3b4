"""The page of one run, and the page that shows several runs side by side."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from pipeline.core.charts.kinds import Chart, Line
from pipeline.core.console import short_path
from pipeline.core.plugin.config import TRAINING_LOSS, flatten
from pipeline.report.page import (
    Block,
    Cell,
    Charts,
    Page,
    Paragraph,
    Picture,
    Section,
    Table,
    as_command,
    status_cell,
)
from pipeline.store.folder import RunFolder
from pipeline.store.inputs import differing_input, splits_differ
from pipeline.store.journal import read_history
from pipeline.store.result import Result, differing_data

MAX_CHARTS = 24
MAX_NAME_LENGTH = 40
UNSET = "(not set)"


def run_page(folder: RunFolder) -> Page:
    result, settings = folder.read_result(), folder.read_settings()
    exports = [[name, *item] for name, paths in result.exports.items() for item in paths.items()]
    pictures = [
        Picture(file.stem, base64.b64encode(file.read_bytes()).decode())
        for file in sorted(folder.plots.glob("*.png"))
    ]
    keys = [[key, str(value)] for key, value in flatten(settings).items()]
    typed = Paragraph(as_command(["pipeline", "train", *result.overrides]), "code")
    sections = [
        Section("Failure", _failure(folder, result)),
        Section("Scores of the kept weights", _scores(result)),
        Section("Learning curves", _curves(folder, result)),
        Section("Predictions", pictures, is_detail=True),
        Section(
            "Exports",
            [Table(["name", "format", "path"], exports)] if exports else [],
            is_detail=True,
        ),
        Section("Settings", [typed, Table(["key", "value"], keys)], is_folded=True),
    ]
    return Page("Run", _run_name(folder, settings), _run_facts(result, settings), sections)


def _run_name(folder: RunFolder, settings: dict[str, Any]) -> str:
    return str(settings.get("tracking", {}).get("run_name") or folder.path.resolve().name)


def _run_facts(result: Result, settings: dict[str, Any]) -> dict[str, object]:
    return {
        "status": status_cell(result.status),
        result.objective_name or "objective": result.objective,
        "steps": f"{result.steps:,}",
        "kept step": result.best_step and f"{result.best_step:,}",
        "training": f"{result.training_seconds:,.1f} s",
        **{kind: settings.get(kind, {}).get("name") for kind in ("data", "model", "optimizer")},
        "started": format_time(result.started_at),
    }


def _score_rows(result: Result) -> list[tuple[str, Mapping[str, float | None]]]:
    """Returns each eval spec's scores, followed by those of the baselines on the same rows."""
    rows: list[tuple[str, Mapping[str, float | None]]] = []
    for spec, scores in result.metrics.items():
        rows.append((spec, scores))
        for kind, by_spec in result.baselines.items():
            if spec in by_spec:
                found = {name: value for name, value in by_spec[spec].items() if name != "rows"}
                rows.append((f"{kind} baseline on {spec}", found))
    return rows


def format_time(seconds: float) -> str | None:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}" if seconds else None


def _failure(folder: RunFolder, result: Result) -> list[Block]:
    if not result.error:
        return []
    blocks: list[Block] = [Paragraph(result.error, "warning")]
    if folder.traceback_file.is_file():
        blocks.append(Paragraph(folder.traceback_file.read_text(encoding="utf-8"), "code"))
    return blocks


def _scores(result: Result) -> list[Block]:
    names = list(dict.fromkeys(name for scores in result.metrics.values() for name in scores))
    rows = [[spec, *map(scores.get, names)] for spec, scores in _score_rows(result)]
    blocks: list[Block] = [Table(["", *names], rows)] if rows else []
    blocks += [Paragraph(warning, "warning") for warning in result.warnings]
    if result.stopped:
        blocks.append(Paragraph(f"Training ended: {result.stopped['reason']}.", "caption"))
    return blocks


def _curves(folder: RunFolder, result: Result) -> list[Block]:
    """Returns a chart for each metric, with a line for each spec that reports it."""
    lines: dict[str, list[Line]] = {"loss": [], result.objective_name.partition("/")[2]: []}
    colours = {"train": 0}
    for key, points in read_history(folder.journal_file).items():
        spec, _, metric = key.partition("/")
        colour = colours.setdefault(spec, len(colours))
        lines.setdefault(metric or spec, []).append(Line(spec, points, colour))
    charts = [Chart(metric, "step", found) for metric, found in lines.items() if found]
    blocks: list[Block] = [Charts(charts[:MAX_CHARTS])] if charts else []
    if more := len(charts[MAX_CHARTS:]):
        blocks.append(Paragraph(f"{more} more metrics are in metrics.jsonl and MLflow.", "caption"))
    return blocks


def side_by_side_page(folders: Sequence[RunFolder]) -> Page:
    results = [folder.read_result() for folder in folders]
    stored = [folder.read_settings() for folder in folders]
    names = [_run_name(folder, settings) for folder, settings in zip(folders, stored, strict=True)]
    counts = Counter(names)
    # Trials are named by their number, or by a list of overrides that can be long.
    names = [
        short_path(folder.path)
        if counts[name] > 1 or name.isdigit() or len(name) > MAX_NAME_LENGTH
        else name
        for name, folder in zip(names, folders, strict=True)
    ]
    header = [Cell(""), *(Cell(name, colour=colour) for colour, name in enumerate(names))]
    facts = [_run_facts(result, settings) for result, settings in zip(results, stored, strict=True)]
    scores = [
        {f"{spec}/{name}": value for spec, row in _score_rows(r) for name, value in row.items()}
        for r in results
    ]
    settings = _rows(
        [{key: str(value) for key, value in flatten(s).items()} for s in stored], UNSET
    )
    different = [row for row in settings if len(set(row[1:])) > 1]
    same = [row[:2] for row in settings if len(set(row[1:])) == 1]
    sections = [
        Section("Runs", [Table(header, _rows(facts)), *_warnings(folders, names, results)]),
        Section(
            "Settings that differ", [Table(header, different) if different else Paragraph("None.")]
        ),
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
    return [Paragraph(note, "warning") for note in notes]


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
