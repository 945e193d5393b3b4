"""A search, in which Optuna chooses each point from the results so far."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hydra.core.override_parser.types import Override

from pipeline.core.config.choices import SearchOptions
from pipeline.core.config.overrides import parse_override
from pipeline.core.console import say, warn
from pipeline.core.errors import UserError
from pipeline.store.sweep import FOLD, REPEATS, SEED, TrialRecord, as_stored
from pipeline.sweep import pruning
from pipeline.sweep.conditions import ConditionalKeys
from pipeline.sweep.folder import JobMaker, SweepFolder, TrialJob
from pipeline.sweep.grid import Sweeper
from pipeline.sweep.ranking import by_point, key_of, point_of, varying_keys
from pipeline.sweep.space import Choice, Span, choices, dimension, sobol

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution
    from optuna.trial import FrozenTrial


# The space counts as used up when this many draws all repeat known points.
ATTEMPTS = 300


class Sampler:
    """Chooses points from the seed and the trials alone, so that a resume needs no state."""

    def __init__(
        self,
        space: Sequence[Choice | Span],
        options: SearchOptions,
        conditional: ConditionalKeys | None = None,
        fixed: Sequence[str] = (),
    ) -> None:
        """`fixed` are the overrides that every point has, which may choose components too."""
        self._space, self._options, self._fixed = space, options, fixed
        self._conditional = conditional if conditional and conditional.keys else None
        self._distributions = {dimension.key: _distribution(dimension) for dimension in space}

    def candidates(self, trials: Iterable[TrialRecord]) -> Iterator[list[str]]:
        """Yields untried points: first the sampler's choice, and then random ones."""
        points = list(by_point(trials).values())
        known = {point_of(self._own(repeats[0].overrides)) for repeats in points}
        for attempt in range(ATTEMPTS):
            point = self._draw(points, attempt)
            if self._conditional:
                point = self._own(self._conditional.applied_to([*self._fixed, *point]))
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
        seeds = np.random.SeedSequence([options.seed, len(points), attempt])
        seed = int(seeds.generate_state(1)[0])
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            if options.sampler == "tpe" and attempt == 0:
                sampler = optuna.samplers.TPESampler(
                    n_startup_trials=options.n_startup_trials,
                    seed=seed,
                    multivariate=True,
                    group=self._conditional is not None,
                    constant_liar=True,
                )
                study = optuna.create_study(sampler=sampler)
                study.add_trials(filter(None, map(self._as_optuna_trial, points)))
            else:
                study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
            params = study.ask(self._distributions).params
        return [
            params[d.key] if isinstance(d, Choice) else d.override(params[d.key])
            for d in self._space
        ]

    def _as_optuna_trial(self, repeats: list[TrialRecord]) -> FrozenTrial | None:
        """Returns one point as an Optuna trial, in which lower values are better."""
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
            last_score = {repeats[0].steps: scores[0]}
            outcome = {"state": TrialState.PRUNED, "intermediate_values": last_score}
        else:
            outcome = {"value": statistics.fmean(scores)}
        texts = {text.partition("=")[0]: text for text in repeats[0].overrides}
        optional = self._conditional.keys if self._conditional else ()
        space = [d for d in self._space if d.key in texts or key_of(d.key) not in optional]
        try:
            params = {
                d.key: texts[d.key]
                if isinstance(d, Choice)
                else parse_override(texts[d.key]).value()
                for d in space
            }
            distributions = {key: self._distributions[key] for key in params}
            return create_trial(params=params, distributions=distributions, **outcome)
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


class Search(Sweeper):
    batch_size: int = 8

    def __init__(
        self,
        folder: SweepFolder,
        maker: JobMaker,
        options: SearchOptions,
        overrides: list[Override],
    ) -> None:
        self._folder, self._maker = folder, maker
        swept = [o for o in overrides if o.is_sweep_override() and o.key_or_group not in REPEATS]
        if not swept:
            raise UserError(
                "hydra/sweeper=search has nothing to search. Give a space, such as "
                "'optimizer.lr=tag(log,interval(1e-4,1e-1))'."
            )
        space = [dimension(override) for override in swept]
        others = [override for override in overrides if override not in swept]
        self._fixed = [str(o.input_line) for o in others if o.key_or_group not in REPEATS]
        seeds, folds = (
            [text for o in others if o.key_or_group == key for text in dict.fromkeys(choices(o))]
            for key in (SEED, FOLD)
        )

        probes = [[*self._fixed, *point, *seeds[:1], *folds[:1]] for point in _probes(space)]
        self._conditional = conditional = maker.conditional_keys(probes)
        probes = [*probes, *_conditional_probes(probes, space, conditional)]
        probes = [list(p) for p in dict.fromkeys(tuple(conditional.applied_to(p)) for p in probes)]
        maker.varying = varying_keys(probes)
        every_fold = maker.folds(probes[0])
        if any(maker.folds(probe) != every_fold for probe in probes):
            raise UserError("data.folds: a search compares its points on the same folds.")
        probes = [[*probe, *every_fold[0]] for probe in probes]
        if not folder.trials:
            maker.choose_trainer(probes)
        self.examples = [maker.job(probe) for probe in probes]
        config = self.examples[0].config
        self._repeats = [
            [*seed, *fold]
            for seed in _seeds(seeds, config.seed, options.n_seeds)
            for fold in [[text] for text in folds] or every_fold
        ]
        self._sampler = Sampler(space, options, conditional, self._fixed)
        self._new_points = options.n_trials
        if options.pruner not in (None, "none"):
            self.pruner = pruning.PrunerSpec(
                rule=options.pruner,
                prune_after=options.prune_after,
                reduction_factor=options.reduction_factor,
                folder=folder.path / pruning.FOLDER,
                judged_seed=config.seed if len(self._repeats) > 1 else None,
                judged_fold=getattr(config.data, "fold", None),
            )
        self.trials = list(folder.trials.values())
        repeated = [[*probes[0], *repeat] for repeat in self._repeats]
        maker.varying = varying_keys([*probes, *repeated, *(t.overrides for t in self.trials)])
        # TPE learns nothing from the points that it has drawn along with this one.
        at_once = options.max_batch_size or self.batch_size
        self._points_at_once = at_once if options.sampler == "tpe" else options.n_trials
        # Stacks that nobody asked for must not cost TPE any results, so it draws only its random
        # first points together.
        is_unasked = maker.pins.trainer and options.sampler == "tpe" and not options.max_batch_size
        self._random_points = options.n_startup_trials if is_unasked else None
        self._take_over_trials()

    def _take_over_trials(self) -> None:
        points, repeats = by_point(self.trials), len(self._repeats)
        if counts := {len(trials) for trials in points.values()} - {repeats}:
            raise UserError(
                f"This search trains each point {counts.pop()} time(s), and means over "
                f"{repeats} would not be comparable. Start a new search."
            )
        restored = {as_stored(text): text for text in self._fixed}
        for trial in self.trials:
            trial.overrides = [restored.get(text, text) for text in trial.overrides]
        self._known = {trial.folder: trial.model_copy() for trial in self.trials}
        unfinished = [trial for trial in self.trials if not trial.is_done]
        self._unfinished = [self._maker.job(t.overrides, t.number, t.folder) for t in unfinished]
        self._new_points = max(0, self._new_points - len(points))
        self.remaining = len(unfinished) + self._new_points * repeats
        self.total = len(self.trials) + self._new_points * repeats

    def ask(self, count: int) -> list[TrialJob]:
        jobs, self._unfinished = self._unfinished, []
        points, repeats = self._points_at_once, len(self._repeats)
        if self._random_points is not None:
            points = max(1, self._random_points - len(self.trials) // repeats)
        while len(jobs) < min(count, points * repeats) and self._new_points:
            self._new_points -= 1
            jobs += self._next_point()
        return jobs

    def tell(self, trial: TrialRecord) -> None:
        self._known[trial.folder] = trial.model_copy()

    def has_succeeded(self) -> bool:
        return self._folder.summary.winner is not None

    def _next_point(self) -> list[TrialJob]:
        for drawn in self._sampler.candidates(self._known.values()):
            point = self._conditional.applied_to([*self._fixed, *drawn])
            try:
                self._maker.job([*point, *self._repeats[0]])
            except UserError as error:  # Valid values can make an invalid combination.
                warn(f"skipping a point. {error}")
            else:
                return [self._add([*point, *repeat]) for repeat in self._repeats]
        say("Every point of the space has been tried.")
        self._new_points = 0
        return []

    def _add(self, overrides: list[str]) -> TrialJob:
        job = self._maker.job(overrides, self._folder.next_number)
        self.trials.append(self._folder.add(job))
        self._known[job.folder] = self.trials[-1].model_copy()
        return job


def _probes(space: Sequence[Choice | Span]) -> list[list[str]]:
    """Returns points with each choice and each span's ends, to find mistakes before training."""
    values = list(map(_probed_values, space))
    first = [options[0] for options in values]
    return [first] + [
        [*first[:index], value, *first[index + 1 :]]
        for index, options in enumerate(values)
        for value in options[1:]
    ]


def _probed_values(dimension: Choice | Span) -> list[str]:
    if isinstance(dimension, Choice):
        return dimension.options
    return [dimension.at(0.001), dimension.at(0.999)]


def _conditional_probes(
    probes: list[list[str]], space: Sequence[Choice | Span], conditional: ConditionalKeys
) -> Iterator[list[str]]:
    """Yields points with each value of a conditional key, which the first choice may lack."""
    for values in (_probed_values(d) for d in space if key_of(d.key) in conditional.keys):
        probe = next(probe for probe in probes if values[0] in conditional.applied_to(probe))
        yield from ([value if text == values[0] else text for text in probe] for value in values)


def _seeds(listed: list[str], first: int, count: int) -> list[list[str]]:
    """Returns the overrides of each repeat. Several seeds are repeats, and are not optimised."""
    if len(listed) > 1 and count > 1:
        raise UserError("Give either several values of seed or hydra.sweeper.n_seeds, not both.")
    if count > 1:
        return [[f"{SEED}={first + index}"] for index in range(count)]
    return [[text] for text in listed] or [[]]
