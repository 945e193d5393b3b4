"""The page of one run."""

import base64
import shlex
from datetime import datetime

from pipeline.charts.kinds import Chart, Line
from pipeline.plugin.config import flatten
from pipeline.record.folder import RunFolder
from pipeline.record.journal import read_history
from pipeline.record.result import Result
from pipeline.report.page import Block, Charts, Page, Picture, Section, Table, Text, status_cell

MAX_CHARTS = 24


def run_page(folder: RunFolder) -> Page:
    result, settings = folder.read_result(), folder.read_settings()
    facts = {
        "status": status_cell(result.status),
        result.objective_name or "objective": result.objective,
        "steps": f"{result.steps:,}",
        "kept step": result.best_step and f"{result.best_step:,}",
        "training": f"{result.training_seconds:,.1f} s",
        **{kind: settings.get(kind, {}).get("name") for kind in ("data", "model", "optimizer")},
        "started": when(result.started_at),
    }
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
        Section("Predictions", pictures),
        Section("Exports", [Table(["name", "format", "path"], exports)] if exports else []),
        Section("Settings", [typed, Table(["key", "value"], keys)], is_folded=True),
    ]
    name = settings.get("tracking", {}).get("run_name")
    return Page("Run", name or folder.path.resolve().name, facts, sections)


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
    rows = [[spec, *map(scores.get, names)] for spec, scores in result.metrics.items()]
    blocks: list[Block] = [Table(["", *names], rows)] if rows else []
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
