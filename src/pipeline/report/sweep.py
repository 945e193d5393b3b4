"""The page of a sweep, and the short forms in which Jupyter shows a run or a sweep."""

import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pipeline.core.charts.kinds import Chart, Dot, Line
from pipeline.core.console import format_value
from pipeline.report.importance import importance_blocks
from pipeline.report.page import (
    Block,
    Cell,
    Charts,
    Page,
    Paragraph,
    Section,
    Table,
    as_fragment,
    status_cell,
)
from pipeline.report.run import UNSET, format_time, run_page
from pipeline.store.folder import RunFolder
from pipeline.store.journal import read_history
from pipeline.store.sweep import (
    FOLD,
    REPEATS,
    Rank,
    SweepSummary,
    TrialRecord,
    baseline_scores,
    read_summary,
)

MAX_ROWS = 200
MAX_CURVES = 100
MAX_DOTS = 2000
COLOURED = 6
RATE = "optimizer.lr"


def sweep_page(path: Path) -> Page:
    summary = read_summary(path)
    counts = Counter(trial.status for trial in summary.trials)
    facts = {
        "status": status_cell(summary.status),
        "trials": ", ".join(f"{count} {status}" for status, count in counts.most_common()) or None,
        f"best {summary.objective_name}": summary.objective,
        "winner": summary.winner and f"trial {summary.winner}",
        "started": format_time(summary.started_at),
    }
    sections = [
        Section("Ranking", [*_ranking(summary), *_baselines(path, summary)]),
        Section("The best rate for each value", _best_rates(summary)),
        Section("Which keys mattered", importance_blocks(summary)),
        Section("Learning curves", _curves(path, summary)),
        Section("The objective against each setting", _effects(summary), is_detail=True),
        Section("Failures", _failures(summary)),
    ]
    return Page("Sweep", path.resolve().name, facts, sections)


def format_score(mean: float, sd: float | None) -> str:
    if sd is None:
        return format_value(mean)
    return (
        f"{format_value(mean)} ± {sd:.4f}" if sd >= 0.0001 else f"{format_value(mean)} ± {sd:.1g}"
    )


def ranking_table(summary: SweepSummary, limit: int) -> Table:
    """Returns the best points, as both the page and the terminal show them."""
    shown = summary.ranking[:limit]
    keys = dict.fromkeys(key for row in summary.ranking for key in row.settings)
    places = [Cell(str(n + 1), colour=n if n < COLOURED else None) for n in range(len(shown))]
    columns: list[tuple[str, Sequence[object]]] = [("rank", places)]
    for key in keys:  # Settings are shown as typed, since format_value would pad 0.01 to 0.0100.
        columns.append((key, [str(row.settings.get(key, UNSET)) for row in shown]))
    if any(trial.code for trial in summary.trials):
        columns.append(("code", [summary.code_of(row) for row in shown]))
    columns.append((summary.objective_name, [format_score(row.mean, row.sd) for row in shown]))
    if early_stops := summary.early_stops(shown):
        columns.append(("stopped early", early_stops))
    has_repeats = any(len(row.trials) + row.missing > 1 for row in shown)
    if has_repeats:
        repeated = tuple(key for key in REPEATS if any(key in t.settings for t in summary.trials))
        title = {(FOLD,): "folds", REPEATS: "repeats"}.get(repeated, "seeds")
        columns.append((title, [_repeats_finished(row) for row in shown]))
    columns.append(("best trial" if has_repeats else "trial", [row.trials[0] for row in shown]))
    rows = zip(*(cells for _, cells in columns), strict=True)
    return Table([title for title, _ in columns], list(rows))


def _repeats_finished(row: Rank) -> int | str:
    count = len(row.trials)
    return f"{count} of {count + row.missing}" if row.missing else count


def _ranking(summary: SweepSummary) -> list[Block]:
    if not summary.ranking:
        return [Paragraph("No trial has finished.", "warning")]
    has_repeats = any(row.sd is not None for row in summary.ranking)
    better = "Lower" if summary.direction == "min" else "Higher"
    caption = f"{better} is better." + " Seeds and folds give a mean ± sd." * has_repeats
    blocks: list[Block] = [
        Paragraph(text, "warning")
        for text in (summary.error, summary.caveat(), summary.code_caveat())
        if text
    ]
    blocks += [ranking_table(summary, MAX_ROWS), Paragraph(caption, "caption")]
    blocks += _left_out(len(summary.ranking), MAX_ROWS, "points")
    if summary.reproduce:
        blocks += [Paragraph("To train the winner again:"), Paragraph(summary.reproduce, "code")]
    return blocks


def _baselines(path: Path, summary: SweepSummary) -> list[Block]:
    """Returns the baselines' scores, followed by the winner's warnings."""
    blocks: list[Block] = []
    for kind, scores in baseline_scores(path, summary).items():
        mean = format_value(statistics.fmean(scores))
        blocks.append(Paragraph(f"The {kind} baseline has a {summary.objective_name} of {mean}."))
    if summary.winner and (winner := RunFolder(path / summary.winner)).holds_run():
        blocks += [Paragraph(warning, "warning") for warning in winner.read_result().warnings]
    return blocks


def _best_rates(summary: SweepSummary) -> list[Block]:
    """Returns the best rate for each value of each key at which several rates were tried."""
    ranked = [row for row in summary.ranking if type(row.settings.get(RATE)) in (int, float)]
    keys = dict.fromkeys(key for row in ranked for key in row.settings if key != RATE)
    blocks = [block for key in keys for block in _best_rate_by(key, ranked, summary)]
    caption = (
        "Each row is the best point with that value, whatever its other settings. If its rate is "
        "the lowest or the highest tried, a better one may lie beyond."
    )
    return [*blocks, Paragraph(caption, "caption")] if blocks else []


def _best_rate_by(key: str, ranked: Sequence[Rank], summary: SweepSummary) -> list[Block]:
    tried: dict[str, set[float]] = {}
    for trial in summary.trials:
        if trial.is_done and type(trial.settings.get(RATE)) in (int, float):
            tried.setdefault(str(trial.settings.get(key, UNSET)), set()).add(trial.settings[RATE])
    # The ranking has the best point first, so in reverse it is the one that stays.
    by_value = {str(row.settings.get(key, UNSET)): row for row in reversed(ranked)}
    best = {value: by_value[value] for value in tried if value in by_value}
    if len(best) < 2 or all(len(rates) == 1 for rates in tried.values()):
        return []
    is_number = all(type(row.settings.get(key)) in (int, float) for row in best.values())
    values = (sorted(best, key=float) if is_number else list(best))[:MAX_ROWS]
    rows, points = [], []
    for index, value in enumerate(values):
        row, rates = best[value], tried[value]
        rate = row.settings[RATE]
        ends = {min(rates): "lowest", max(rates): "highest" if len(rates) > 1 else "only one"}
        edge = Cell(f"the {ends[rate]} tried", "warning") if rate in ends else ""
        rows.append([value, str(rate), edge, format_score(row.mean, row.sd), row.trials[0]])
        points.append((float(value) if is_number else index, rate))
    chart = Chart(
        f"The best {RATE} by {key}",
        key,
        [Line("best rate", points, 0)],
        y_label=RATE,
        categories=() if is_number else values,
        x_values=[x for x, _ in points],
        y_is_rate=True,
    )
    header = [key, f"best {RATE}", "", summary.objective_name, "trial"]
    return [Table(header, rows), Charts([chart]), *_left_out(len(best), MAX_ROWS, "values")]


def _curves(path: Path, summary: SweepSummary) -> list[Block]:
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
    return [
        Charts(charts),
        Paragraph(caption, "caption"),
        *_left_out(len(trials), MAX_CURVES, "curves"),
    ]


def _effects(summary: SweepSummary) -> list[Block]:
    trials = [trial for trial in summary.trials if trial.is_done]
    keys = dict.fromkeys(key for trial in trials for key in trial.settings)
    if not (keys and summary.ranking):
        return []
    charts = [_effect(key, trials[:MAX_DOTS], summary) for key in keys]
    caption = "A dot for each trial. The winner is ringed, pruned trials are orange, and × failed."  # noqa: RUF001
    return [
        Charts(charts),
        Paragraph(caption, "caption"),
        *_left_out(len(trials), MAX_DOTS, "trials"),
    ]


def _effect(key: str, trials: list[TrialRecord], summary: SweepSummary) -> Chart:
    if summary.kind == "search":  # A trial without the key has a choice that lacks it.
        trials = [trial for trial in trials if key in trial.settings]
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


def _failures(summary: SweepSummary) -> list[Block]:
    rows = [[t.folder, _label(t), t.error] for t in summary.trials if t.status == "failed"]
    table = Table(["trial", "settings", "cause"], rows[:MAX_ROWS])
    return [table, *_left_out(len(rows), MAX_ROWS, "failures")] if rows else []


def _label(trial: TrialRecord) -> str:
    return " ".join(f"{key}={value}" for key, value in trial.settings.items()) or trial.folder


def _left_out(count: int, limit: int, what: str) -> list[Block]:
    note = Paragraph(
        f"{limit} of {count:,} {what} are shown. sweep.json lists every trial.", "caption"
    )
    return [note] if count > limit else []


def run_html(path: Path) -> str:
    return as_fragment(run_page(RunFolder(path)))


def sweep_html(path: Path) -> str:
    return as_fragment(sweep_page(path))
