"""Finds what a reader must know before trusting an experiment's verdicts."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from pipeline.compare.plan import Workload
from pipeline.compare.record import Experiment, OptimizerResult
from pipeline.compare.tuning import RATE
from pipeline.core.config.overrides import parse_override
from pipeline.core.plugin.optimizer import log_interval
from pipeline.sweep.space import Choice, dimension


def caveats(workload: Workload, experiment: Experiment) -> list[str]:
    found = []
    reasons = [s.against_first.reason for s in experiment.optimizers.values() if s.against_first]
    for entry in workload.entries:
        label, optimizer = entry.label, experiment.optimizers[entry.label]
        other = experiment.against(label)
        base = experiment.optimizers[other]
        if f"{label} learned at no rate" in reasons:
            found.append(f"{label} learned at no rate, so it is worse than one that learns.")
            continue
        found += [*_tuning_warnings(label, optimizer), *_seed_warnings(label, optimizer)]
        found += _untried_value_warnings(label, optimizer)
        groups = workload.differences(entry, other)
        if groups:
            found.append(f"{label} and {other} differ in the {' and the '.join(groups)} too.")
        if optimizer is not base and not (optimizer.problem or base.problem):
            found += _pair_warnings(label, optimizer, other, base)
    return found


def _pair_warnings(
    label: str, optimizer: OptimizerResult, first: str, base: OptimizerResult
) -> Iterator[str]:
    if optimizer.trials_per_seed != base.trials_per_seed:
        yield (
            f"{label} had {optimizer.trials_per_seed} trial(s) and {first} had "
            f"{base.trials_per_seed}, because a space has fewer points than --trials."
        )
    if optimizer.pace and base.pace and optimizer.pace.steps != base.pace.steps:
        yield (
            f"{label} ran {optimizer.pace.steps:,} steps and {first} ran {base.pace.steps:,}: "
            "a monitor or a callback stopped one of them."
        )
    own, other = ([run.test for run in side.seeds] for side in (optimizer, base))
    judged = optimizer.against_first
    if judged and judged.p_value and not judged.difference and None not in (*own, *other):
        yield f"One seed of {label} or {first} was far worse than the rest, so ranks decided."
    if optimizer.test and own == other:
        yield f"{label} and {first} scored exactly the same on every seed."


def _tuning_warnings(label: str, optimizer: OptimizerResult) -> Iterator[str]:
    runs = [*optimizer.extra_trials, *optimizer.trials]
    if crashed := [run for run in runs if run.failure == "crashed"]:
        yield f"{len(crashed)} of {label}'s {len(runs)} trials crashed: {_cause(crashed[0].error)}"
    if optimizer.problem:
        yield (
            f"{label} could not be tuned: {optimizer.problem}. To score it all the same, type "
            f"its rate or its range, as in {label}.lr=0.001."
        )
    elif optimizer.winner is None:
        yield f"{label} failed in every trial. If its rates were too high, search lower ones."
    elif optimizer.trials_per_seed == 1:
        yield f"{label} had one trial, so it was not tuned."
    elif len({(run.seed, run.validation) for run in optimizer.trials}) == optimizer.tunings:
        yield f"Every trial of {label} scored the same: its space makes no difference."
    else:
        yield from _edge_warnings(label, optimizer)


def _untried_value_warnings(label: str, optimizer: OptimizerResult) -> Iterator[str]:
    for key, sweep in optimizer.space.items():
        axis = dimension(parse_override(f"{key}={sweep}"))
        tried = {repr(run.settings[key]) for run in optimizer.trials}
        listed = len(set(axis.options)) if isinstance(axis, Choice) else 0
        if 0 < len(tried) < listed:
            yield (
                f"{label} tried only {len(tried)} of the {listed} values of "
                f"{key.removeprefix('optimizer.')}. Raise --trials to try them all."
            )


def _edge_warnings(label: str, optimizer: OptimizerResult) -> Iterator[str]:
    """Warns of each setting whose best value was mostly at one end of a fixed range."""
    winners = [run for run in optimizer.seeds if not run.failure]
    if optimizer.tunings == 1 and optimizer.winner:
        winners = [optimizer.winner]
    for key, sweep in optimizer.space.items():
        tried = defaultdict(set)
        for run in optimizer.trials:
            if type(run.settings[key]) in (int, float):
                tried[run.seed].add(run.settings[key])
        ends = Counter[str]()
        for run in winners:
            value, values = run.settings[key], tried[run.seed]
            # Nothing lies below a decay or a momentum of 0.
            if value and value in values and ("interval(" in sweep or len(values) > 2):
                ends.update(lowest=value == min(values), highest=value == max(values))
        for end, count in ends.items():
            if 2 * count > len(winners) and not (key == RATE and optimizer.is_range_found):
                pick = max if end == "highest" else min
                yield _at_edge(label, key, pick(run.settings[key] for run in winners), end)


def _at_edge(label: str, key: str, value: float, end: str) -> str:
    name = key.removeprefix("optimizer.")
    wider = f": '{label}.{name}={log_interval(value).replace(' ', '')}'" if key == RATE else "."
    return (
        f"{label}'s best {name}, {value:g}, is the {end} one tried, at the edge of a space that "
        f"is kept as given. It may do better beyond. Move the space{wider}"
    )


def _seed_warnings(label: str, optimizer: OptimizerResult) -> Iterator[str]:
    seeds = optimizer.seeds
    if failed := [run for run in seeds if run.failure]:
        crashes = [f" One crashed: {_cause(r.error)}" for r in failed if r.failure == "crashed"]
        yield (
            f"{label} failed on {len(failed)} of {len(seeds)} seeds. They rank last in its "
            f"verdict, and its mean leaves them out.{''.join(crashes[:1])}"
        )
    elif seeds and len({(run.validation, run.test) for run in seeds}) == 1:
        yield f"{label} scored the same on every seed, so its interval shows no more than rounding."


def _cause(error: str | None) -> str:
    return (error or "").partition("\n")[0]
