"""Chooses a search's next point with Optuna."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from pipeline.config.overrides import parse_override
from pipeline.config.sweeping import SearchOptions
from pipeline.record.sweep import TrialRecord
from pipeline.sweep.ranking import by_point, point_of
from pipeline.sweep.space import Choice, Span, sobol

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution
    from optuna.trial import FrozenTrial

# Draws that may all repeat known points before the space counts as used up.
ATTEMPTS = 300


class Sampler:
    """Keeps no state: the next point follows from the seed and the trials, across resumes."""

    def __init__(self, space: Sequence[Choice | Span], options: SearchOptions) -> None:
        self._space, self._options = space, options
        self._distributions = {dimension.key: _distribution(dimension) for dimension in space}

    def candidates(self, trials: Iterable[TrialRecord]) -> Iterator[list[str]]:
        """Points that have not been tried: the sampler's choice, and then random ones."""
        points = list(by_point(trials).values())
        known = {point_of(self._own(repeats[0].overrides)) for repeats in points}
        for attempt in range(ATTEMPTS):
            point = self._draw(points, attempt)
            if point_of(point) not in known:
                known.add(point_of(point))
                yield point

    def _own(self, overrides: Sequence[str]) -> list[str]:
        return [text for text in overrides if text.partition("=")[0] in self._distributions]

    def _draw(self, points: list[list[TrialRecord]], attempt: int) -> list[str]:
        import numpy as np
        import optuna

        options = self._options
        if options.sampler == "quasi_random" and attempt == 0:
            return sobol(self._space, len(points) + 1, options.seed)[-1]
        seed = int(
            np.random.SeedSequence([options.seed, len(points), attempt]).generate_state(1)[0]
        )
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            if options.sampler == "tpe" and attempt == 0:
                sampler = optuna.samplers.TPESampler(
                    n_startup_trials=options.n_startup_trials,
                    seed=seed,
                    multivariate=True,
                    constant_liar=True,
                )
                study = optuna.create_study(sampler=sampler)
                study.add_trials(filter(None, map(self._told, points)))
            else:
                study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
            params = study.ask(self._distributions).params
        return [
            params[d.key] if isinstance(d, Choice) else d.override(params[d.key])
            for d in self._space
        ]

    def _told(self, repeats: list[TrialRecord]) -> FrozenTrial | None:
        """One point as Optuna's trial, with lower values better."""
        from optuna.trial import TrialState, create_trial

        scores = [
            trial.objective * (1 if trial.direction == "min" else -1)
            for trial in repeats
            if trial.objective is not None and trial.status in ("finished", "pruned")
        ]
        outcome: dict[str, Any]
        if not all(trial.has_ended for trial in repeats):
            outcome = {"state": TrialState.RUNNING}
        elif len(scores) < len(repeats):
            # TPE ignores a failed trial, and would go on proposing what diverges.
            outcome = {"state": TrialState.PRUNED}
        elif any(trial.status == "pruned" for trial in repeats):
            outcome = {
                "state": TrialState.PRUNED,
                "intermediate_values": {repeats[0].steps: scores[0]},
            }
        else:
            outcome = {"value": statistics.fmean(scores)}
        texts = {text.partition("=")[0]: text for text in repeats[0].overrides}
        try:
            params = {
                d.key: texts[d.key]
                if isinstance(d, Choice)
                else parse_override(texts[d.key]).value()
                for d in self._space
            }
            return create_trial(params=params, distributions=self._distributions, **outcome)
        except (KeyError, ValueError):  # The space has changed since, and has lost this point.
            return None


def _distribution(dimension: Choice | Span) -> BaseDistribution:
    from optuna import distributions

    if isinstance(dimension, Choice):
        return distributions.CategoricalDistribution(dimension.options)
    low, high, step, log = dimension.low, dimension.high, dimension.step, dimension.log
    if dimension.is_whole:
        return distributions.IntDistribution(int(low), int(high), log, int(step or 1))
    return distributions.FloatDistribution(low, high, log, step)
