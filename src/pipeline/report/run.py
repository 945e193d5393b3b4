"""The page of one run."""

import base64
import shlex
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from pipeline.charts.kinds import Chart, Line
from pipeline.plugin.config import flatten
from pipeline.record.folder import RunFolder
from pipeline.record.journal import read_history
from pipeline.record.result import Result
from pipeline.report.page import Block, Charts, Page, Picture, Section, Table, Text, status_cell

MAX_CHARTS = 24


def run_page(folder: RunFolder) -> Page:
    result, settings = folder.read_result(), folder.read_settings()
    exports = [[name, *item] for name, paths in result.exports.items() for item in paths.items()]
    pictures = [
        Picture(file.stem, base64.b64encode(file.read_bytes()).decode())
        for file in sorted(folder.plots.glob("*.png"))
    ]
    keys = [[key, str(value)] for key, value in flatten(settings).items()]
    typed = Text(shlex.join(["pipeline", "train", *result.overrides]), "code")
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
    return Page("Run", run_name(folder, settings), run_facts(result, settings), sections)


def run_name(folder: RunFolder, settings: dict[str, Any]) -> str:
    return str(settings.get("tracking", {}).get("run_name") or folder.path.resolve().name)


def run_facts(result: Result, settings: dict[str, Any]) -> dict[str, object]:
    return {
        "status": status_cell(result.status),
        result.objective_name or "objective": result.objective,
        "steps": f"{result.steps:,}",
        "kept step": result.best_step and f"{result.best_step:,}",
        "training": f"{result.training_seconds:,.1f} s",
        **{kind: settings.get(kind, {}).get("name") for kind in ("data", "model", "optimizer")},
        "started": when(result.started_at),
    }


def score_rows(result: Result) -> list[tuple[str, Mapping[str, float | None]]]:
    """Each eval spec's scores, followed by those of the baselines on the same rows."""
    rows: list[tuple[str, Mapping[str, float | None]]] = []
    for spec, scores in result.metrics.items():
        rows.append((spec, scores))
        for kind, by_spec in result.baselines.items():
            if spec in by_spec:
                found = {name: value for name, value in by_spec[spec].items() if name != "rows"}
                rows.append((f"{kind} baseline on {spec}", found))
    return rows


def when(seconds: float) -> str | None:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}" if seconds else None


def _failure(folder: RunFolder, result: Result) -> list[Block]:
    if not result.error:
        return []
    blocks: list[Block] = [Text(result.error, "warning")]
    if folder.traceback_file.is_file():
        blocks.append(Text(folder.traceback_file.read_text(encoding="utf-8"), "code"))
    return blocks


def _scores(result: Result) -> list[Block]:
    names = list(dict.fromkeys(name for scores in result.metrics.values() for name in scores))
    rows = [[spec, *map(scores.get, names)] for spec, scores in score_rows(result)]
    blocks: list[Block] = [Table(["", *names], rows)] if rows else []
    blocks += [Text(warning, "warning") for warning in result.warnings]
    if result.stopped:
        blocks.append(Text(f"Training ended: {result.stopped['reason']}.", "caption"))
    return blocks


def _curves(folder: RunFolder, result: Result) -> list[Block]:
    """A chart for each metric, with a line for each spec that reports it."""
    lines: dict[str, list[Line]] = {"loss": [], result.objective_name.partition("/")[2]: []}
    colours = {"train": 0}
    for key, points in read_history(folder.journal_file).items():
        spec, _, metric = key.partition("/")
        colour = colours.setdefault(spec, len(colours))
        lines.setdefault(metric or spec, []).append(Line(spec, points, colour))
    charts = [Chart(metric, "step", found) for metric, found in lines.items() if found]
    blocks: list[Block] = [Charts(charts[:MAX_CHARTS])] if charts else []
    if more := len(charts[MAX_CHARTS:]):
        blocks.append(Text(f"{more} more metrics are in metrics.jsonl and MLflow.", "caption"))
    return blocks
