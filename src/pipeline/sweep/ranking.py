"""Tells trials apart by their overrides, ranks them by the objective, and prints the ranking."""

import statistics
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from pipeline.core.config.overrides import parse_override
from pipeline.core.console import say, show_table, warn
from pipeline.core.plugin.config import TopLevelOptions
from pipeline.report.sweep import ranking_table
from pipeline.store.sweep import REPEATS, Rank, SweepSummary, TrialRecord, as_stored

SHOWN_RANKS = 20
LABEL_KEY = "tracking.tags.optimizer_label"
"""A comparison tags each of its trials with this key, which is no setting to show."""


def key_of(override: str) -> str:
    """Returns an override's key. Hydra's parser would take a millisecond for each."""
    return override.lstrip("+~").partition("=")[0].partition("@")[0].strip()


def may_choose_group(key: str) -> bool:
    return not ("." in key or key in TopLevelOptions.model_fields)


def varied_settings(
    overrides: Iterable[str], keys: Collection[str] | None = None
) -> dict[str, Any]:
    """Returns the overrides' values by key, leaving out where the trial is tracked."""
    parsed = map(parse_override, map(as_stored, overrides))
    return {
        item.key_or_group: "removed" if item.is_delete() else item.value()
        for item in parsed
        if item.key_or_group != "tracking.uri" and (keys is None or item.key_or_group in keys)
    }


def varying_keys(points: Iterable[Sequence[str]]) -> tuple[str, ...]:
    keyed = [{key_of(text): text for text in point} for point in points]

    def varies(key: str) -> bool:
        texts = {point.get(key) for point in keyed}
        values = (text and varied_settings([text]) for text in texts)
        first = repr(next(values))
        return any(repr(value) != first for value in values)

    keys = dict.fromkeys(key for point in keyed for key in point if key != "tracking.uri")
    return tuple(filter(varies, keys))


def label(overrides: Iterable[str], keys: Collection[str]) -> str:
    shown = set(keys) - {LABEL_KEY}
    return " ".join(as_stored(text) for text in overrides if key_of(text) in shown)


def point_of(overrides: Iterable[str]) -> str:
    """Returns a key that is equal for trials that differ only in the seed and the fold."""
    return repr(
        sorted(item for item in varied_settings(overrides).items() if item[0] not in REPEATS)
    )


def by_point(trials: Iterable[TrialRecord]) -> dict[str, list[TrialRecord]]:
    points: dict[str, list[TrialRecord]] = {}
    for trial in trials:
        points.setdefault(point_of(trial.overrides), []).append(trial)
    return points


def rank(summary: SweepSummary) -> None:
    """Fills in the ranking and the winner. The objective is never a test metric."""
    finished = [t for t in summary.trials if t.status == "finished" and t.objective is not None]
    summary.ranking, summary.winner, summary.objective = [], None, None
    if not finished:
        return
    summary.objective_name, summary.direction = finished[0].objective_name, finished[0].direction
    sign = 1 if summary.direction == "min" else -1
    scores = {
        trial.folder: trial.objective
        for trial in finished
        if trial.objective is not None and trial.objective_name == summary.objective_name
    }
    for repeats in by_point(summary.trials).values():
        folders = [trial.folder for trial in repeats if trial.folder in scores]
        if values := [scores[folder] for folder in folders]:
            row = Rank(
                settings={k: v for k, v in repeats[0].settings.items() if k not in REPEATS},
                mean=statistics.fmean(values),
                sd=statistics.stdev(values) if len(values) > 1 else None,
                trials=sorted(folders, key=lambda folder: sign * scores[folder]),
                missing=len(repeats) - len(values),
            )
            summary.ranking.append(row)
    summary.ranking.sort(key=lambda row: (row.missing > 0, sign * row.mean))
    summary.winner, summary.objective = summary.ranking[0].trials[0], summary.ranking[0].mean


def show_ranking(summary: SweepSummary) -> None:
    table = ranking_table(summary, SHOWN_RANKS)
    say("")
    show_table(list(map(str, table.header)), table.rows)
    if len(summary.ranking) > SHOWN_RANKS:
        say(f"... and {len(summary.ranking) - SHOWN_RANKS} more in sweep.json.")
    if others := {t.objective_name for t in summary.trials} - {summary.objective_name, ""}:
        say(f"Trials with another objective are not ranked: {', '.join(sorted(others))}.")
    for caveat in filter(None, (summary.caveat(), summary.code_caveat())):
        warn(caveat)
