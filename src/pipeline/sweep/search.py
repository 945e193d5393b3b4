"""A search: each point is chosen when there is room for it, from the results so far."""

from collections.abc import Sequence

from hydra.core.override_parser.types import Override

from pipeline.config.sweeping import SearchOptions
from pipeline.console import say, warn
from pipeline.errors import UserError
from pipeline.record.sweep import FOLD, REPEATS, SEED, TrialRecord, as_stored
from pipeline.sweep import pruning
from pipeline.sweep.folder import SweepFolder
from pipeline.sweep.jobs import JobMaker, TrialJob
from pipeline.sweep.ranking import by_point, varying_keys
from pipeline.sweep.sampling import Sampler
from pipeline.sweep.space import Choice, Span, choices, dimension
from pipeline.sweep.sweeper import Sweeper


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
        maker.varying = varying_keys(probes)
        every_fold = maker.folds(probes[0])
        if any(maker.folds(probe) != every_fold for probe in probes):
            raise UserError("data.folds: a search compares its points on the same folds.")
        probes = [[*probe, *every_fold[0]] for probe in probes]
        self.examples = [maker.job(probe) for probe in probes]
        config = self.examples[0].config
        self._repeats = [
            [*seed, *fold]
            for seed in _seeds(seeds, config.seed, options.n_seeds)
            for fold in [[text] for text in folds] or every_fold
        ]
        self._sampler, self._new_points = Sampler(space, options), options.n_trials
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
        self._most_at_once = (at_once if options.sampler == "tpe" else options.n_trials) * len(
            self._repeats
        )
        self._continue()

    def _continue(self) -> None:
        """Takes over the trials that the folder holds."""
        points, repeats = by_point(self.trials), len(self._repeats)
        if counts := {len(trials) for trials in points.values()} - {repeats}:
            raise UserError(
                f"This search trains each point {counts.pop()} time(s), and means over "
                f"{repeats} would not be comparable. Start a new search."
            )
        restored = {as_stored(text): text for text in self._fixed}
        for trial in self.trials:
            trial.overrides = [restored.get(text, text) for text in trial.overrides]
        self._told = {trial.folder: trial.model_copy() for trial in self.trials}
        unfinished = [trial for trial in self.trials if not trial.is_done]
        self._unfinished = [self._maker.job(t.overrides, t.number, t.folder) for t in unfinished]
        self._new_points = max(0, self._new_points - len(points))
        self.remaining = len(unfinished) + self._new_points * repeats
        self.total = len(self.trials) + self._new_points * repeats

    def ask(self, count: int) -> list[TrialJob]:
        jobs, self._unfinished = self._unfinished, []
        while len(jobs) < min(count, self._most_at_once) and self._new_points:
            self._new_points -= 1
            jobs += self._next_point()
        return jobs

    def tell(self, trial: TrialRecord) -> None:
        self._told[trial.folder] = trial.model_copy()

    def has_succeeded(self) -> bool:
        return self._folder.summary.winner is not None

    def _next_point(self) -> list[TrialJob]:
        for point in self._sampler.candidates(self._told.values()):
            try:
                self._maker.job([*self._fixed, *point, *self._repeats[0]])
            except UserError as error:  # Values that are valid apart need not be so together.
                warn(f"skipping a point. {error}")
            else:
                return [self._add([*self._fixed, *point, *repeat]) for repeat in self._repeats]
        say("Every point of the space has been tried.")
        self._new_points = 0
        return []

    def _add(self, overrides: list[str]) -> TrialJob:
        job = self._maker.job(overrides, self._folder.next_number)
        self.trials.append(self._folder.add(job))
        self._told[job.folder] = self.trials[-1].model_copy()
        return job


def _probes(space: Sequence[Choice | Span]) -> list[list[str]]:
    """Each choice and each span's ends, once: a mistake in the space shows before training."""
    values = [d.options if isinstance(d, Choice) else [d.at(0.001), d.at(0.999)] for d in space]
    first = [options[0] for options in values]
    return [first] + [
        [*first[:index], value, *first[index + 1 :]]
        for index, options in enumerate(values)
        for value in options[1:]
    ]


def _seeds(listed: list[str], first: int, count: int) -> list[list[str]]:
    """The overrides of each repeat. A sweep over `seed` means repeats, not a seed to optimise."""
    if len(listed) > 1 and count > 1:
        raise UserError("Give either several values of seed or hydra.sweeper.n_seeds, not both.")
    if count > 1:
        return [[f"{SEED}={first + index}"] for index in range(count)]
    return [[text] for text in listed] or [[]]
