"""Says which of a search's keys mattered, by Optuna's fANOVA."""

import math
import random
import warnings
from typing import Any

from pipeline.report.page import Block, Cell, Paragraph, Table
from pipeline.store.sweep import REPEATS, SweepSummary

FEWEST_POINTS = 8
TREES, DEPTH = 32, 8
CAPTION = (
    "Each key's share in what single keys explain of the ranking, by Optuna's fANOVA on {count} "
    "points. A pruned or diverged point ranks last. The shares hold for the values that were "
    "tried, and are rough for a few dozen points."
)

Point = tuple[dict[str, Any], float]
"""A point's settings and its score, of which lower is better."""


def importance_blocks(summary: SweepSummary) -> list[Block]:
    points = _points(summary) if summary.kind == "search" else []
    keys = dict.fromkeys(key for settings, _ in points for key in settings)
    varied = [key for key in keys if len({repr(s[key]) for s, _ in points if key in s}) > 1]
    if len(varied) < 2:
        return []
    if len(points) < FEWEST_POINTS:
        return [Paragraph(f"It takes {FEWEST_POINTS} points to tell.", "caption")]
    if len({score for _, score in points}) == 1:
        return [Paragraph("Every point has the same score.", "caption")]
    rows = [
        [key, f"{share:.0%}", Cell("", interval=(0, share)), sum(key in s for s, _ in points)]
        for key, share in importances(points, varied).items()
    ]
    table = Table(["key", "importance", "", "points with this key"], rows)
    return [table, Paragraph(CAPTION.format(count=len(points)), "caption")]


def _points(summary: SweepSummary) -> list[Point]:
    def named(settings: dict[str, Any]) -> str:
        return repr(sorted(settings.items()))

    sign = 1 if summary.direction == "min" else -1
    points = {named(row.settings): (row.settings, sign * row.mean) for row in summary.ranking}
    for trial in summary.trials:
        if trial.status == "pruned" or trial.failure_kind == "diverged":
            settings = {key: value for key, value in trial.settings.items() if key not in REPEATS}
            points[named(settings)] = settings, math.inf
    return list(points.values())


def importances(points: list[Point], keys: list[str]) -> dict[str, float]:
    """Returns each key's share, the largest first.

    Scores and numbers count by their ranks, so that neither a log scale nor one huge loss matters.
    """
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    draws = random.Random(0)
    columns: dict[str, list[Any]] = {}
    distributions: dict[str, BaseDistribution] = {}
    for key in keys:
        tried = [settings[key] for settings, _ in points if key in settings]
        # A point that lacks the key gets a random value, which says nothing about its score.
        values = [settings.get(key, draws.choice(tried)) for settings, _ in points]
        if all(type(value) in (int, float) for value in values):
            columns[key], distributions[key] = _ranks(values), FloatDistribution(0, 1)
        else:
            columns[key] = list(map(repr, values))
            distributions[key] = CategoricalDistribution(sorted(set(columns[key])))
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study()
    for number, score in enumerate(_ranks([score for _, score in points])):
        params = {key: column[number] for key, column in columns.items()}
        study.add_trial(
            optuna.create_trial(params=params, distributions=distributions, value=score)
        )
    evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=TREES, max_depth=DEPTH, seed=0)
    with warnings.catch_warnings(action="ignore"):  # A tree with one leaf has no variance.
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _ranks(values: list[float]) -> list[float]:
    """Returns each value's place between 0 and 1."""
    from scipy.stats import rankdata

    return [float(rank - 0.5) / len(values) for rank in rankdata(values)]
