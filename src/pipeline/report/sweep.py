"""The page of a sweep.

A run or a sweep as Jupyter shows it: a table with its curves.
"""

import statistics
from collections import Counter
from pathlib import Path

from pipeline.core.charts.kinds import Chart, Dot, Line
from pipeline.core.console import format_value
from pipeline.report.page import (
    REPORT_FILE,
    Block,
    Cell,
    Charts,
    Page,
    Section,
    Table,
    Text,
    as_fragment,
    status_cell,
    write_page,
)
from pipeline.report.run import run_page, when
from pipeline.store.folder import RunFolder
from pipeline.store.journal import read_history
from pipeline.store.sweep import REPEATS, Summary, TrialRecord, baseline_scores, read_summary

MAX_ROWS = 200
MAX_CURVES = 100
MAX_DOTS = 2000
COLOURED = 6
UNSET = "(default)"


def write_sweep_report(path: Path) -> None:
    write_page(sweep_page(path), path / REPORT_FILE)


def sweep_page(path: Path) -> Page:
    summary = read_summary(path)
    counts = Counter(trial.status for trial in summary.trials)
    facts = {
        "status": status_cell(summary.status),
        "trials": ", ".join(f"{count} {status}" for status, count in counts.most_common()) or None,
        f"best {summary.objective_name}": summary.objective,
        "winner": summary.winner and f"trial {summary.winner}",
        "started": when(summary.started_at),
    }
    sections = [
        Section("Ranking", [*_ranking(summary), *_baselines(path, summary)]),
        Section("Learning curves", _curves(path, summary)),
        Section("The objective against each setting", _effects(summary), is_detail=True),
        Section("Failures", _failures(summary)),
    ]
    return Page("Sweep", path.resolve().name, facts, sections)


def _ranking(summary: Summary) -> list[Block]:
    if not summary.ranking:
        return [Text("No trial has finished.", "warning")]
    keys = list(dict.fromkeys(key for row in summary.ranking for key in row.settings))
    has_repeats = any(len(row.trials) + row.missing > 1 for row in summary.ranking)
    mixes_code = any(trial.code for trial in summary.trials)
    early = summary.early_stops(summary.ranking[:MAX_ROWS])
    rows = []
    for index, row in enumerate(summary.ranking[:MAX_ROWS]):
        spread = "" if row.sd is None else f" ± {format_value(row.sd)}"
        rows.append(
            [
                Cell(str(index + 1), colour=index if index < COLOURED else None),
                *(str(row.settings.get(key, UNSET)) for key in keys),
                *[summary.code_of(row)] * mixes_code,
                format_value(row.mean) + spread,
                *early[index : index + 1],
                *[f"{len(row.trials)} of {len(row.trials) + row.missing}"] * has_repeats,
                row.trials[0],
            ]
        )
    last = ["repeats finished", "best trial"] if has_repeats else ["trial"]
    last = ["stopped early", *last] if early else last
    header = ["rank", *keys, *["code"] * mixes_code, summary.objective_name, *last]
    better = "Lower" if summary.direction == "min" else "Higher"
    caption = f"{better} is better." + " Seeds and folds give a mean ± sd." * has_repeats
    blocks: list[Block] = [
        Text(text, "warning")
        for text in (summary.error, summary.caveat(), summary.code_caveat())
        if text
    ]
    blocks += [Table(header, rows), Text(caption, "caption")]
    blocks += _left_out(len(summary.ranking), MAX_ROWS, "points")
    if summary.reproduce:
        blocks += [Text("To train the winner again:"), Text(summary.reproduce, "code")]
    return blocks


def _baselines(path: Path, summary: Summary) -> list[Block]:
    """With the winner's warnings."""
    blocks: list[Block] = []
    for kind, scores in baseline_scores(path, summary).items():
        mean = format_value(statistics.fmean(scores))
        blocks.append(Text(f"The {kind} baseline has a {summary.objective_name} of {mean}."))
    if summary.winner and (winner := RunFolder(path / summary.winner)).holds_run():
        blocks += [Text(warning, "warning") for warning in winner.read_result().warnings]
    return blocks


def _curves(path: Path, summary: Summary) -> list[Block]:
    leaders = {row.trials[0]: index for index, row in enumerate(summary.ranking[:COLOURED])}
    trials = sorted(summary.trials, key=lambda trial: leaders.get(trial.folder, COLOURED))
    lines: dict[str, list[Line]] = {summary.objective_name: [], "train/loss": []}
    for trial in trials[:MAX_CURVES]:
        history = read_history(RunFolder(path / trial.folder).journal_file)
        for key in lines.keys() & history.keys():
            lines[key].append(Line(_label(trial), history[key], leaders.get(trial.folder)))
    charts = [Chart(key, "step", found, of_many_runs=True) for key, found in lines.items() if found]
    if not charts:
        return []
    caption = "The best trial of each leading point is in colour. Point at a line for its settings."
    return [Charts(charts), Text(caption, "caption"), *_left_out(len(trials), MAX_CURVES, "curves")]


def _effects(summary: Summary) -> list[Block]:
    trials = [trial for trial in summary.trials if trial.is_done]
    keys = dict.fromkeys(key for trial in trials for key in trial.settings)
    if not (keys and summary.ranking):
        return []
    charts = [_effect(key, trials[:MAX_DOTS], summary) for key in keys]
    caption = "A dot for each trial. The winner is ringed, pruned trials are orange, and × failed."  # noqa: RUF001
    return [Charts(charts), Text(caption, "caption"), *_left_out(len(trials), MAX_DOTS, "trials")]


def _effect(key: str, trials: list[TrialRecord], summary: Summary) -> Chart:
    values = [trial.settings.get(key, UNSET) for trial in trials]
    is_number = key not in REPEATS and all(type(value) in (int, float) for value in values)
    names = [] if is_number else list(dict.fromkeys(map(str, values)))
    dots = []
    for trial, value in zip(trials, values, strict=True):
        has_failed = trial.status == "failed" or trial.objective is None
        outcome = "failed" if has_failed else format_value(trial.objective)
        dots.append(
            Dot(
                f"{_label(trial)}: {outcome}",
                value if is_number else names.index(str(value)),
                None if has_failed else trial.objective,
                colour=5 if has_failed else int(trial.status == "pruned"),
                is_best=trial.folder == summary.winner,
            )
        )
    title = f"{summary.objective_name} by {key}"
    return Chart(title, key, dots=dots, categories=names, x_is_setting=True, of_many_runs=True)


def _failures(summary: Summary) -> list[Block]:
    rows = [[t.folder, _label(t), t.error] for t in summary.trials if t.status == "failed"]
    table = Table(["trial", "settings", "cause"], rows[:MAX_ROWS])
    return [table, *_left_out(len(rows), MAX_ROWS, "failures")] if rows else []


def _label(trial: TrialRecord) -> str:
    return " ".join(f"{key}={value}" for key, value in trial.settings.items()) or trial.folder


def _left_out(count: int, limit: int, what: str) -> list[Block]:
    note = Text(f"{limit} of {count:,} {what} are shown. sweep.json lists every trial.", "caption")
    return [note] if count > limit else []


def run_html(path: Path) -> str:
    return as_fragment(run_page(RunFolder(path)))


def sweep_html(path: Path) -> str:
    return as_fragment(sweep_page(path))
