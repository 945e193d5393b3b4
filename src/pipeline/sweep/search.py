"""A search: each point is chosen when there is room for it, from the results so far."""

import dataclasses
from collections.abc import Iterator, Sequence

from pipeline.config.sweeping import SearchOptions
from pipeline.console import say, warn
from pipeline.errors import UserError
from pipeline.record.files import without_credentials
from pipeline.sweep import pruning
from pipeline.sweep.batches import Batches
from pipeline.sweep.driver import Driver, SweepContext
from pipeline.sweep.jobs import Job, read_options
from pipeline.sweep.outcome import conclude, show_outcome
from pipeline.sweep.ranking import SEED, by_point
from pipeline.sweep.sampling import Sampler
from pipeline.sweep.space import Choice, Span, choices, dimension, read_arguments

BATCH_SIZE = 8


def sweep_search(context: SweepContext, arguments: list[str]) -> None:
    driver, ledger = context.driver, context.driver.ledger
    options = read_options(SearchOptions, driver.master, "hydra.sweeper")
    overrides = read_arguments(options.params, arguments, context.config_loader)
    swept = [o for o in overrides if o.is_sweep_override() and o.key_or_group != SEED]
    if not swept:
        raise UserError(
            "hydra/sweeper=search has nothing to search. Give a space, such as "
            "'optimizer.lr=tag(log,interval(1e-4,1e-1))'."
        )
    space = [dimension(override) for override in swept]
    others = [override for override in overrides if override not in swept]
    fixed = [str(o.input_line) for o in others if o.key_or_group != SEED]
    listed = [text for o in others if o.key_or_group == SEED for text in choices(o)]

    probes = [[*fixed, *point, *listed[:1]] for point in _probes(space)]
    driver.name_trials(probes)
    examples = [driver.job(probe) for probe in probes]
    config = examples[0].config
    seeds = _seeds(listed, config.seed, options.n_seeds)
    driver.name_trials([*probes, *([*probes[0], *seed] for seed in seeds)])
    driver.task = dataclasses.replace(driver.task, export=options.export == "all")
    if options.pruner not in (None, "none"):
        pruner = pruning.PrunerSpec(
            rule=options.pruner,
            prune_after=options.prune_after,
            reduction_factor=options.reduction_factor,
            folder=ledger.path / pruning.FOLDER,
            judged_seed=config.seed if len(seeds) > 1 else None,
        )
        driver.task = dataclasses.replace(driver.task, pruner=pruner)
    if isinstance(driver.pool, Batches):
        driver.pool.size = options.max_batch_size or BATCH_SIZE

    points = by_point(ledger.trials.values())
    if counts := {len(trials) for trials in points.values()} - {len(seeds)}:
        raise UserError(
            f"This search trains each point on {counts.pop()} seed(s), and means over "
            f"{len(seeds)} would not be comparable. Start a new search."
        )
    # sweep.json holds no credentials.
    restored = {without_credentials(text): text for text in fixed}
    for trial in ledger.trials.values():
        trial.overrides = [restored.get(text, text) for text in trial.overrides]
    unfinished = [driver.job_of(trial) for trial in ledger.trials.values() if not trial.is_done]
    new_points = max(0, options.n_trials - len(points))
    count = len(unfinished) + new_points * len(seeds)
    driver.check(examples if count else [])
    with driver.tracked(config.tracking):
        sampler = Sampler(space, options)
        jobs = _jobs(driver, unfinished, sampler, new_points, fixed, seeds)
        driver.run(jobs, count, len(ledger.trials) + new_points * len(seeds))
        driver.settle()
        exported = conclude(ledger, config.tracking, options.export)
        if all(trial.is_done for trial in ledger.trials.values()):
            ledger.summary.status = "finished" if ledger.summary.winner and exported else "failed"
    show_outcome(ledger, list(ledger.trials.values()), config.tracking)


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
    return [[text] for text in dict.fromkeys(listed)] or [[]]


def _jobs(
    driver: Driver,
    unfinished: list[Job],
    sampler: Sampler,
    new_points: int,
    fixed: list[str],
    seeds: list[list[str]],
) -> Iterator[Job]:
    ledger = driver.ledger
    yield from unfinished
    for _ in range(new_points):
        for point in sampler.candidates(ledger.trials.values()):
            try:
                jobs = [driver.job([*fixed, *point, *seeds[0]])]
                break
            except UserError as error:  # Values that are valid apart need not be so together.
                warn(f"skipping a point. {error}")
        else:
            say("Every point of the space has been tried.")
            return
        ledger.add(jobs[0])
        for seed in seeds[1:]:
            jobs.append(driver.job([*fixed, *point, *seed]))
            ledger.add(jobs[-1])
        # Before a folder exists: a resume must know what it holds.
        ledger.save()
        yield from jobs
