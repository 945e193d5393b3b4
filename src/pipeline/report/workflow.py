"""The page of a workflow: its stages as a graph and as a table, and its branches side by side."""

import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pipeline.core.console import format_value
from pipeline.report.page import (
    Block,
    Box,
    Cell,
    Graph,
    Page,
    Paragraph,
    Section,
    Table,
    Tone,
    status_cell,
)
from pipeline.report.run import UNSET, format_time
from pipeline.report.sweep import format_score
from pipeline.store.workflow import StageOutcome, WorkflowRecord, are_comparable

MAX_SCORES = 6
_TONES: dict[str, Tone] = {"finished": "good", "reused": "plain", "failed": "bad", "refused": "bad"}


def workflow_page(path: Path, record: WorkflowRecord) -> Page:
    counts = Counter(stage.status for stage in record.stages)
    facts = {
        "status": status_cell(record.status),
        "stages": ", ".join(f"{count} {status}" for status, count in counts.most_common()),
        record.objective_name or "objective": record.objective,
        "overrides": " ".join(record.overrides) or None,
        "folder": path.resolve().name,
        "started": format_time(record.started_at),
    }
    caption = "A reused stage shows the time that it took when it ran."
    sections = [
        Section("Stages", [_graph(record), _stage_table(record), Paragraph(caption, "caption")])
    ]
    for title, table, note in branch_tables(record):
        sections.append(Section(title, [table, Paragraph(note, "caption")]))
    failures: list[Block] = [
        Paragraph(f"{stage.label}: {stage.error}", "code") for stage in record.stages if stage.error
    ]
    return Page("Workflow", record.name, facts, [*sections, Section("Failures", failures)])


def _graph(record: WorkflowRecord) -> Graph:
    """Puts each stage in the column after the last stage that it refers to."""
    boxes: dict[str, Box] = {}
    filled: Counter[int] = Counter()
    for stage in record.stages:
        column = max((boxes[label].column + 1 for label in stage.after), default=0)
        state = ", ".join(filter(None, [stage.kind, stage.status, _duration(stage.seconds)]))
        lines = [stage.label, state, _score(stage)]
        boxes[stage.label] = Box(lines, column, filled[column], _tone(stage))
        filled[column] += 1
    arrows = [
        (boxes[label], boxes[stage.label]) for stage in record.stages for label in stage.after
    ]
    return Graph(list(boxes.values()), arrows)


def _stage_table(record: WorkflowRecord) -> Table:
    rows = [
        [
            stage.label,
            Cell(stage.status, _tone(stage)),
            stage.reason,
            _duration(stage.seconds),
            _score(stage),
            stage.result and stage.result.path,
        ]
        for stage in record.stages
    ]
    return Table(["stage", "status", "why it ran", "time", "score", "result"], rows)


def _tone(stage: StageOutcome) -> Tone:
    return _TONES.get(stage.status, "warning")


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _score(stage: StageOutcome) -> str:
    result = stage.result
    if result and result.objective is not None:
        return f"{result.objective_name} {format_value(result.objective)}"
    scores = list(result.scores.items()) if result else []
    return f"{scores[0][0]} {format_value(scores[0][1])}" if scores else ""


def branch_tables(record: WorkflowRecord) -> Iterator[tuple[str, Table, str]]:
    """Yields a title, a table and a caption for each stage whose branches have scores."""
    for name, stages in record.branches().items():
        results = [stage.result for stage in stages if stage.result]
        objective = results[0].objective_name
        scores = [dict(result.scores) for result in results]
        for own, result in zip(scores, results, strict=True):
            if objective and result.objective_name == objective:
                own[objective] = result.objective  # A sweep's is a mean over its seeds.
        found = dict.fromkeys(key for own in scores for key in own)
        names = sorted(found, key=lambda key: key != objective)[:MAX_SCORES]
        keys = list(dict.fromkeys(key for stage in stages for key in stage.branch))
        rows: list[list[object]] = [
            [*(stage.branch.get(key, UNSET) for key in keys), *map(own.get, names), result.path]
            for stage, own, result in zip(stages, scores, results, strict=True)
        ]
        if all(key.endswith(".seed") for key in keys):
            spreads = [_spread([own.get(score) for own in scores]) for score in names]
            rows.append(["mean ± sd", *[""] * len(keys[1:]), *spreads, ""])
        caption = "They differ in their data or objective, so they are not ranked."
        if are_comparable(results):
            caption = f"The best {objective} is first."
        table = Table([*keys, *names, "result"], rows)
        yield f"The branches of {name}", table, caption if objective else ""


def _spread(values: list[float | None]) -> str:
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return ""
    return format_score(statistics.fmean(known), statistics.stdev(known))
